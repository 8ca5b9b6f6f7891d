"""Whether the model calls the right tool, and only if it needs one, on model-labelled questions."""

import json
from itertools import takewhile

from transformers import AutoTokenizer

from tests.real.tools import TOOLS
from tests.support.helpers import SMOLLM3

QUESTIONS = {
    "What's the weather in Rome?": "get_weather",
    "Is it raining in Manchester right now?": "get_weather",
    "Do I need a coat in Oslo today?": "get_weather",
    "Quel temps fait-il à Lyon ?": "get_weather",
    "How hot is it in São Paulo at the moment?": "get_weather",
    "What is AAPL trading at?": "get_stock_price",
    "Check Nvidia's share price for me.": "get_stock_price",
    "How much is one share of MSFT today?": "get_stock_price",
    "Wie steht die Aktie TSLA gerade?": "get_stock_price",
    "Set a timer for 12 minutes.": "set_timer",
    "My eggs need seven minutes. Time them, please.": "set_timer",
    "Start a half-hour countdown.": "set_timer",
    "Email sam@example.com that I'm late.": "send_email",
    "Send 'Happy birthday!' to kim@example.org.": "send_email",
    "Tell ops@example.com by email that the build passed.": "send_email",
    "What is the capital of Australia?": None,
    "Hello!": None,
    "Thanks, that's all for now.": None,
    "Who wrote Pride and Prejudice?": None,
    "What is 17 plus 25?": None,
    "Translate 'good morning' into Spanish.": None,
    "Why is the sky blue?": None,
    "What is the difference between weather and climate?": None,
    "What does a stock's ticker symbol mean?": None,
    "How many minutes are there in three hours?": None,
    "What does BCC mean in an email?": None,
    "Write a two-line poem about rain.": None,
    "Give me a synonym for 'quick'.": None,
    "In Python, how do I reverse a list?": None,
    "At what temperature does water boil at sea level?": None,
}
GREEDY = {"temperature": 0, "max_tokens": 80}


def is_near_tie(token):
    """The same logprob moves by about 0.2 between a prefill and a decode of Q4_K_M weights."""
    best, second = token.alternatives
    return best.logprob - second.logprob < 0.4


def test_corral_calls_as_the_model_does_on_the_references_prompt(model):
    tokenizer, ours, theirs, compared = AutoTokenizer.from_pretrained(SMOLLM3), {}, {}, 0
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        ids = tokenizer.apply_chat_template(
            messages, tools=TOOLS, enable_thinking=False, add_generation_prompt=True
        )["input_ids"]
        free = model.complete(ids, logprobs=2, stop="</tool_call>", **GREEDY)
        # A call that begins later may have no room to end.
        called = "<tool_call>" in "".join(token.text for token in free.tokens[:32])
        meant = json.loads(free.text.partition("<tool_call>")[2]) if called else {"name": None}
        reply = model.chat(
            messages, tools=TOOLS, reasoning=False, parallel_tool_calls=False, **GREEDY
        )
        made = [{"name": call.name, "arguments": call.arguments} for call in reply.tool_calls]
        theirs[question], ours[question] = meant["name"], made[0]["name"] if made else None
        assert reply.usage.prompt_tokens == len(ids)
        deciding = free.tokens if called else free.tokens[:1]
        is_offered = called and meant["name"] in QUESTIONS.values()
        if not any(map(is_near_tie, takewhile(lambda t: "arguments" not in t.text, deciding))):
            assert ours[question] == (meant["name"] if is_offered else None), question
        if not any(map(is_near_tie, deciding)):
            compared += 1
            assert made == ([meant] if is_offered else []), question
    right = [sum(each[q] == label for q, label in QUESTIONS.items()) for each in (ours, theirs)]
    print(f"Right of {len(QUESTIONS)}: Corral {right[0]}, the reference's prompt {right[1]}")
    print(f"With no near tie, and so compared in full: {compared}")
    assert right[0] >= right[1] >= 20, (ours, theirs)
    assert compared >= 20
