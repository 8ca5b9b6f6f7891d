"""Texts in many scripts, and odd ones, for comparisons with a model's own code."""

import unicodedata

from hypothesis import strategies as st

SENTENCES = {
    "Latin": "The naïve café owner didn't charge €3.50 for Übung, smørrebrød or İstanbul's çay.",
    "Vietnamese": "Tôi thích uống cà phê sữa đá vào buổi sáng.",
    "Greek": "Ο ΟΔΥΣΣΕΥΣ ταξίδεψε δέκα χρόνια για να φτάσει στην Ιθάκη.",
    "Cyrillic": "Ёжик ждёт, пока йогурт остынет; їжак теж.",
    "Armenian": "Երևանը Հայաստանի մայրաքաղաքն է։",
    "Georgian": "თბილისი საქართველოს დედაქალაქია.",
    "Hebrew": "שָׁלוֹם, מה שלומך היום?",
    "Arabic": "ذَهَبَ الولدُ إلى المدرسة في الساعة ٨.",
    "Persian": "من می\u200cخواهم کتاب\u200cها را بخوانم.",
    "Devanagari": "मुझे हिन्दी में किताबें पढ़ना पसंद है।",
    "Bengali": "আমি বাংলায় গান গাই।",
    "Tamil": "நான் தமிழ் கற்றுக்கொள்கிறேன்.",
    "Thai": "วันนี้อากาศดีมาก ฉันจะไปตลาดน้ำ",
    "Khmer": "ខ្ញុំចូលចិត្តអានសៀវភៅ",
    "Tibetan": "བཀྲ་ཤིས་བདེ་ལེགས།",
    "Ethiopic": "ሰላም፣ እንዴት ነህ?",
    "Korean": "사과와 수건을 샀어요. 값은 얼마예요?",
    "Japanese": "がっこうでプログラミングを勉強しています。ｶﾀｶﾅも。",
    "Chinese": "今天的天空是什么颜色？𠮷野家，１２３。",
}
ODD = [
    "",
    "   ",
    " leading, trailing  and   inner spaces ",
    "tabs\tand\r\nline\n\nbreaks\n",
    "🙂 👩\u200d👩\u200d👧 🇫🇷 ❤\ufe0f ✨",
    unicodedata.normalize("NFD", "Crème brûlée, 한국어, がぎぐ"),
    "zero\u200bwidth\u00a0no-break\u00adsoft\ufeffmark\u2060joined\x00\x07\ufffd",
    "ﬁne ① ½ ㎏ Ⅷ 𝐛𝐨𝐥𝐝 ǅ ß",
    "x" * 150 + " " + "ab" * 40,
    "def f(x):\n    return {'a': x**2, \"b\": [1_000, 3.14e-5]}  # https://example.com/?a=b&c",
    "a [SEP] b [MASK] c </s> d <mask> e <unk>",
    "▁already ▁▁marked ##piece",
]
TEXTS = [*SENTENCES.values(), *ODD]
LONG = [" ".join([sentence] * 60) for sentence in list(SENTENCES.values())[::4]]


def mixed_texts(*extra):
    """Stretches of all those, cut anywhere and joined in any order."""
    stretches = st.builds(
        lambda text, start, length: text[start % len(text) :][:length],
        st.sampled_from([text for text in TEXTS if text]),
        st.integers(0, 200),
        st.integers(1, 20),
    )
    joints = st.sampled_from([" ", "  ", "\n", " \n", "'s", "1234", ".", *extra])
    return st.lists(stretches | joints, min_size=1, max_size=8).map("".join)
