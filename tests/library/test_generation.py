import asyncio
import concurrent.futures
import signal
import subprocess
import sys

import pytest

import corral
from tests.support.helpers import ENDLESS, FRANCE, SMOL, ask_engine, wait_until

STORY = "Once upon a time"


def engine_is_idle(model):
    return not any(slot["is_processing"] for slot in ask_engine(model, "/slots"))


def most_written(model):
    slots = ask_engine(model, "/slots")
    return max(slot["next_token"][0]["n_decoded"] for slot in slots if "next_token" in slot)


def test_chat_answers_and_counts(smol):
    reply = smol.chat(FRANCE, temperature=0, max_tokens=6)
    assert reply.text.startswith("The capital of France is Paris")
    assert reply.finish_reason == "length"
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (37, 6)
    assert 0 < reply.timings.first_token_seconds < reply.timings.total_seconds


def test_a_reply_ends_by_itself(smol):
    assert smol.chat("Say hi.", temperature=0).finish_reason == "stop"


def test_a_stream_spells_the_whole_reply(smol):
    options = {"temperature": 0, "max_tokens": 7}
    chunks = list(smol.stream(FRANCE, **options))
    assert len(chunks) > 4
    assert "".join(c.text for c in chunks) == smol.chat(FRANCE, **options).text
    assert [c.finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["length"]


def test_system_and_prefilled_turns(smol):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": FRANCE},
        {"role": "assistant", "content": "The capital of France is"},
    ]
    reply = smol.chat(messages, temperature=0, max_tokens=1)
    assert reply.text == " Paris"
    shorthand = smol.chat(messages[1:], system="Be brief.", max_tokens=1)
    assert shorthand.usage.prompt_tokens == reply.usage.prompt_tokens


def test_template_override_from_a_file_saved_on_windows(home, tmp_path):
    path = tmp_path / "bare.jinja"
    path.write_bytes("{% for m in messages %}{{ m.content }}\r\n{% endfor %}".encode("utf-16"))
    with corral.load(SMOL, template=path, slots=1) as model:
        count = model.chat(STORY, max_tokens=1).usage.prompt_tokens
        assert count == len(model.tokenize(f"{STORY}\n"))


def test_tokens_round_trip_and_serve_as_a_prompt(smol):
    text = "def f(x):\n\treturn 12345  # 안녕 🎉"
    assert smol.detokenize(smol.tokenize(text)) == text
    from_ids = smol.complete(smol.tokenize(STORY), temperature=0, max_tokens=4)
    assert from_ids.text == smol.complete(STORY, temperature=0, max_tokens=4).text


def test_a_seed_repeats(smol):
    def sample(seed):
        return smol.complete(STORY, temperature=2, top_k=0, seed=seed, max_tokens=10).text

    assert sample(2**32 - 1) == sample(2**32 - 1) != sample(8)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 0.001}, {"min_p": 1}])
def test_each_filter_tames_a_hot_temperature(smol, narrow):
    hot = {"temperature": 5, "top_k": 0, "top_p": 1, "min_p": 0, "max_tokens": 5}
    greedy = smol.complete(STORY, temperature=0, max_tokens=5).text
    assert smol.complete(STORY, **hot, seed=1).text != greedy
    assert smol.complete(STORY, **hot | narrow, seed=1).text == greedy


def test_typical_p_leaves_one_choice(smol):
    options = {"temperature": 5, "typical_p": 0.001, "max_tokens": 5}
    assert len({smol.complete(STORY, **options, seed=seed).text for seed in range(3)}) == 1


@pytest.mark.parametrize(
    "penalty", [{"repetition_penalty": 3}, {"frequency_penalty": 2}, {"presence_penalty": 2}]
)
def test_each_penalty_steers_away_from_a_repeat(smol, penalty):
    def repeats(**options):
        prompt = "He had a dog. She had a"
        return smol.complete(prompt, temperature=0, max_tokens=1, **options).text.count("dog")

    assert repeats(**penalty) < repeats() == repeats(**penalty, penalty_window=0)


def test_logit_bias_and_ignore_eos(smol):
    (cat,) = smol.tokenize(" cat")
    assert smol.complete(STORY, logit_bias={cat: 100}, max_tokens=2).text == " cat cat"
    (end,) = smol.tokenize("<|im_end|>")
    assert smol.complete(STORY, logit_bias={end: 100}).usage.completion_tokens == 1
    unending = smol.complete(STORY, logit_bias={end: 100}, ignore_eos=True, max_tokens=5)
    assert (unending.finish_reason, unending.usage.completion_tokens) == ("length", 5)


def test_a_stop_string_may_span_tokens(smol):
    reply = smol.chat(FRANCE, temperature=0, stop="nce is")
    assert (reply.text, reply.finish_reason, reply.stop) == ("The capital of Fra", "stop", "nce is")


def test_the_cap_on_half_a_stop_string_loses_nothing(smol):
    options = {"temperature": 0, "stop": "France is", "max_tokens": 4}
    streamed = "".join(chunk.text for chunk in smol.stream(FRANCE, **options))
    assert streamed == smol.chat(FRANCE, **options).text == "The capital of France"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": 1.5}, "top_p"),
        ({"top_k": True}, "top_k"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"stop": [""]}, "stop"),
        ({"penalty_window": 10**9}, "penalty_window"),
        ({"logit_bias": {10**6: 1}}, "logit_bias"),
        ({"temprature": 1}, "Did you mean temperature"),
    ],
)
def test_a_bad_option_is_refused_by_name(smol, options, named):
    with pytest.raises(corral.InvalidRequest, match=named):
        smol.chat("Hi", **options)


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        ("", "empty"),
        ([], "empty"),
        (7, "list of messages"),
        ([{"role": 7, "content": "x"}], r"messages\[0\].role"),
        ([{"role": "user"}], "content is required"),
        ([{"role": "user", "content": [{"type": "input_audio"}]}], "input_audio"),
    ],
)
def test_a_bad_conversation_is_refused(smol, prompt, cause):
    with pytest.raises(corral.InvalidRequest, match=cause):
        smol.chat(prompt)


def test_a_bad_token_id_is_refused(smol):
    with pytest.raises(corral.InvalidRequest, match="49151"):
        smol.detokenize([49152])
    with pytest.raises(corral.InvalidRequest, match="-1"):
        smol.complete([-1])


def test_a_prompt_over_the_limit_gives_both_counts(smol):
    with pytest.raises(corral.PromptTooLong, match=r"9001 .* 8192") as caught:
        smol.complete("word " * 9000)
    assert (caught.value.tokens, caught.value.limit) == (9001, 8192)


def test_threads_are_batched_together(smol):
    def story(number):
        return smol.complete(f"{number}. {STORY}", max_tokens=24, ignore_eos=True)

    with concurrent.futures.ThreadPoolExecutor(12) as threads:
        replies = threads.map(story, range(12))
        wait_until(lambda: sum(s["is_processing"] for s in ask_engine(smol, "/slots")) > 1)
        assert [reply.usage.completion_tokens for reply in replies] == [24] * 12


def test_leaving_a_stream_stops_the_work(smol):
    for _ in smol.stream("Tell a story", **ENDLESS):
        break
    wait_until(lambda: engine_is_idle(smol), 10)
    assert most_written(smol) < 500


def test_tasks_share_a_model_and_cancel_alone(smol):
    async def main():
        async with corral.aload(SMOL) as model:
            doomed = asyncio.create_task(model.chat("Tell a story", **ENDLESS))
            chunks = [chunk async for chunk in model.stream(FRANCE, temperature=0, max_tokens=8)]
            doomed.cancel()
            async for _ in model.stream("Tell a story", **ENDLESS):
                break
            return chunks, await model.tokenize("hi")

    chunks, tokens = asyncio.run(main())
    assert "Paris" in "".join(chunk.text for chunk in chunks)
    assert tokens == smol.tokenize("hi")
    wait_until(lambda: engine_is_idle(smol), 10)
    assert most_written(smol) < 500


def test_blocking_calls_work_inside_a_running_loop(smol):
    async def cell():
        return smol.chat(FRANCE, temperature=0, max_tokens=8).text

    assert "Paris" in asyncio.run(cell())


def test_ctrl_c_stops_the_reply_and_keeps_the_model(home, tmp_path):
    script = tmp_path / "no_main_guard.py"
    script.write_text(f"""
import corral
model = corral.load({SMOL!r}, slots=1)
try:
    print("asking", flush=True)
    model.chat("Tell a story", ignore_eos=True, max_tokens=4000)
except KeyboardInterrupt:
    print(model.chat({FRANCE!r}, temperature=0, max_tokens=8))
""")
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "asking\n"
        process.send_signal(signal.SIGINT)
        assert "Paris" in process.stdout.read()
    assert process.returncode == 0
