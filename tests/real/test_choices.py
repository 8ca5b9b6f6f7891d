"""Whether the model calls the right tool, and only if it needs one, on model-labelled questions."""

import re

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
GREEDY = {"temperature": 0, "max_tokens": 32}


def test_corral_chooses_at_least_as_well_as_the_references_prompt(model):
    tokenizer, ours, theirs = AutoTokenizer.from_pretrained(SMOLLM3), {}, {}
    for question in QUESTIONS:
        messages = [{"role": "user", "content": question}]
        ids = tokenizer.apply_chat_template(
            messages, tools=TOOLS, enable_thinking=False, add_generation_prompt=True
        )["input_ids"]
        called = re.search(r'<tool_call>\s*{"name": "(\w+)"', model.complete(ids, **GREEDY).text)
        theirs[question] = called and called[1]
        reply = model.chat(messages, tools=TOOLS, reasoning=False, **GREEDY)
        ours[question] = next((call.name for call in reply.tool_calls), None)
        assert reply.usage.prompt_tokens == len(ids)
        is_offered = theirs[question] in QUESTIONS.values()
        assert ours[question] == (theirs[question] if is_offered else None), question
    right = [sum(each[q] == label for q, label in QUESTIONS.items()) for each in (ours, theirs)]
    print(f"Right of {len(QUESTIONS)}: Corral {right[0]}, the reference's prompt {right[1]}")
    assert right[0] >= right[1] >= 20, (ours, theirs)
