import re
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import settings as examples
from hypothesis import strategies as st

from corral.core.configuration.settings import LoadSettings
from corral.core.errors import DoesNotFit, InvalidModel, Unsupported
from corral.core.util.units import GIB, KIB, MIB
from corral.gguf.draft_heads import DraftHead
from corral.gguf.header import Tensor
from corral.planner import defaults
from corral.planner.fit import Parts, attempt, fit
from corral.planner.machine import CpuKernels, Gpu, Machine
from corral.planner.shape import shape_of
from tests.planner.headers import companion, header, parts

DENSE, MOE = parts(), parts(layer_bytes=32 * MIB, experts_bytes=512 * MIB)
PROJECTOR = companion("clip", "v.blk.0.attn_q.weight", GIB)
SSM = {"ssm__conv_kernel": 4, "ssm__inner_size": 8192, "ssm__state_size": 16}
KINDS = {
    "dense": ("llama", {}),
    "window": ("gemma2", {"attention__sliding_window": 1024}),
    "latent": (
        "deepseek2",
        {"attention__head_count_kv": 1, "attention__key_length": 576}
        | {"attention__value_length": 512, "attention__key_length_mla": 192},
    ),
    "recurrent": ("mamba", SSM | {"attention__head_count": 0, "attention__head_count_kv": None}),
    "hybrid": ("qwen35", SSM | {"full_attention_interval": 4}),
    "encoder": ("bert", {"attention__causal": False}),
}


def machine(ram=64, *gpus, unified=False):
    cards = tuple(Gpu(f"GPU{at}", int(size * GIB), unified) for at, size in enumerate(gpus))
    return Machine(int(ram * GIB), 4, cards)


def planned(model=DENSE, on=None, needs=0, **settings):
    return fit(model, LoadSettings(**settings), needs, on or machine())


STATE = 4 * 8192 * (3 + 16)


@pytest.mark.parametrize(
    ("kind", "kv_type", "expected"),
    [
        ("dense", "f16", 8192 * 128 * KIB),
        ("dense", "f32", 8192 * 256 * KIB),
        ("dense", "q8_0", 8192 * 68 * KIB),
        ("dense", "q4_0", 8192 * 36 * KIB),
        ("window", "f16", (8192 + 1024 + 1024 * defaults.CHECKPOINTS) * 64 * KIB),
        ("latent", "f16", 8192 * 32 * 576 * 2),
        ("recurrent", "q4_0", 32 * STATE * (1 + defaults.CHECKPOINTS)),
        ("hybrid", "f16", 8192 * 32 * KIB + 24 * STATE * (1 + defaults.CHECKPOINTS)),
    ],
)
def test_each_kind_of_cache(kind, kv_type, expected):
    model = parts(KINDS[kind][0], **KINDS[kind][1])
    plan = planned(model, ctx=8192, slots=3, batch=512, kv_type=kv_type, speculate=False)
    # The windows of all slots share the room for one batch.
    assert plan.devices[0].kv_bytes == 3 * expected + 512 * 64 * KIB * (kind == "window")
    assert bool(plan.checkpoints) == (kind in ("window", "recurrent", "hybrid"))


@pytest.mark.parametrize(("vram", "slots"), [(24, 8), (140, 32)])
def test_a_gpu_is_used_and_half_of_it_is_left_for_a_second_model(vram, slots):
    plan = planned(on=machine(64, vram))
    assert (plan.all_on_gpu, plan.slots >= slots) == (True, True)
    assert plan.context >= 32000 + 7 * defaults.TOKENS_PER_SLOT
    assert planned(on=machine(64, vram), needs=32000).slots >= slots
    second = planned(on=machine(64, vram - plan.vram_bytes[0] / GIB))
    assert (second.all_on_gpu, second.slots >= 8) == (True, True)


def test_a_cpu_gets_slots_and_the_whole_context_where_memory_allows():
    small = parts(layer_bytes=32 * MIB, context_length=8192, attention__head_count_kv=12)
    plan = planned(small, machine(23))
    assert (plan.slots, plan.context, plan.tokens > 3 * 8192) == (8, 8192, True)
    assert 0 < plan.snapshot_bytes < plan.ram_bytes < 23 * GIB / 2
    assert planned(small, replace(machine(23), snapshot_limit=MIB)).snapshot_bytes == MIB


def test_the_context_grows_on_demand_and_slots_give_way():
    first, grown = planned(on=machine(12)), planned(on=machine(12), needs=32768)
    assert first.context < 32768 <= grown.context <= first.context_limit
    assert planned(needs=10**9, rope_scale=2).context == 262144
    tight = planned(on=machine(8), needs=10**9)
    assert tight.context == tight.context_limit == tight.tokens
    with pytest.raises(DoesNotFit):
        planned(on=machine(8), ctx=tight.context + 256)


def test_an_encoder_reads_a_text_in_one_batch():
    plan = planned(parts("bert", attention__causal=False), needs=600)
    assert plan.batch == plan.context >= 600
    assert (plan.devices[0].kv_bytes, plan.speculates) == (0, False)


def test_an_encoders_unwritten_logits_count_only_where_the_engine_commits_them():
    encoder = parts("bert", attention__causal=False)
    lazy = planned(encoder, ctx=512, slots=1)
    eager = planned(encoder, replace(machine(), has_lazy_memory=False), ctx=512, slots=1)
    assert eager.ram_bytes - lazy.ram_bytes == 512 * shape_of(encoder.weights).vocabulary * 4 > 0


def test_an_encoders_slots_take_no_memory():
    encoder = parts("bert", attention__causal=False)
    one, eight = (planned(encoder, ctx=2048, slots=slots) for slots in (1, 8))
    assert one.ram_bytes == eight.ram_bytes


def test_speculation_is_on_unless_turned_off():
    assert planned().speculates
    assert not planned(speculate=False).speculates


def test_placement():
    assert planned(on=machine(64, 4, 24, 8)).tensor_split == (0, 33, 0)
    spread = planned(on=machine(64, 3, 5))
    assert spread.gpu_layers == 33
    assert 0 < spread.tensor_split[0] < spread.tensor_split[1]
    assert all(device.compute_bytes > 400 * MIB for device in spread.devices[1:])
    part = planned(on=machine(64, 3))
    assert 0 < part.gpu_layers < 32
    experts = planned(MOE, machine(64, 8))
    assert experts.gpu_layers == 33
    assert 0 < experts.cpu_expert_layers < 32
    assert planned(on=machine(64, 0.3)).vram_bytes == (0,)


def test_a_cache_of_experts_takes_its_room_only_where_some_are_on_the_cpu():
    plain, cached = (planned(MOE, machine(64, 8), moe_cache_size=size) for size in (None, "2GiB"))
    assert cached.cpu_expert_layers == plain.cpu_expert_layers + 4
    assert cached.devices[1].weights_bytes == plain.devices[1].weights_bytes
    assert planned(MOE, machine(64, 24), moe_cache_size="20GiB") == planned(MOE, machine(64, 24))


def test_placement_settings_are_honoured():
    two = machine(64, 24, 12)
    assert planned(on=two, main_gpu=1).tensor_split == (0, 33)
    assert planned(on=two, tensor_split=[1, 2]).tensor_split == (11, 22)
    assert planned(on=two, gpu_layers=10).gpu_layers == 10
    assert planned(on=two, gpu_layers=0).vram_bytes == (0, 0)
    with pytest.raises(DoesNotFit, match=r"of GPU0.*gpu_layers"):
        planned(on=machine(64, 2), gpu_layers=99)


def test_unified_memory_is_counted_once():
    plan = planned(on=machine(8, 8, unified=True))
    assert (plan.gpu_layers, plan.vram_bytes) == (33, (0,))
    assert plan.devices[0].weights_bytes == DENSE.weights[0].file_bytes
    assert planned(on=machine(4, 4)).gpu_layers
    with pytest.raises(DoesNotFit):
        planned(on=machine(4, 4, unified=True))


def test_repacked_weights_are_not_held_twice():
    once, twice = (planned(parts(kind="Q4_K"), ctx=512, slots=1, mmap=m) for m in (None, True))
    assert not once.mmap
    assert twice.ram_bytes > once.ram_bytes + 3 * GIB


def with_kernels(ram=64, **facts):
    return replace(machine(ram), kernels=CpuKernels(**facts))


def test_weights_stay_mapped_where_our_kernels_cover_every_type_that_would_be_repacked():
    model = parts(kind="Q4_K")
    covered, lacking = (planned(model, with_kernels(mapped_types={t})) for t in ("Q4_K", "Q6_K"))
    assert (covered.mmap, covered.repacks) == (True, False)
    assert (lacking.mmap, lacking.repacks) == (False, True)
    assert covered.ram_bytes == lacking.ram_bytes


def test_one_matrix_that_our_kernels_lack_does_not_repack_the_model():
    usual = header(kind="Q4_K")
    tensors = [*usual.tensors[:-1], Tensor("blk.0.ffn_up.weight", (4096, 64), "IQ4_NL", MIB, 0)]
    model = Parts((replace(usual, tensors=tensors),))
    assert not planned(model, with_kernels(mapped_types={"Q4_K"})).repacks
    assert planned(model, with_kernels(mapped_types={"IQ4_NL"})).repacks


@pytest.mark.parametrize(
    ("speedup", "ram", "settings", "flash_attention"),
    [
        (0.6, 64, {}, False),
        (0.95, 64, {}, True),
        (None, 64, {}, True),
        (0.6, 64, {"flash_attention": True}, True),
        (0.6, 64, {"kv_type": "q8_0"}, True),
        # Here its scores would shorten the longest prompt.
        (0.6, 12, {}, True),
    ],
)
def test_flash_attention_is_off_where_it_measured_slower(speedup, ram, settings, flash_attention):
    plan = planned(on=with_kernels(ram, flash_speedup=speedup), **settings)
    assert plan.flash_attention == flash_attention


def test_every_part_is_counted():
    adapter = companion("llama", "blk.3.attn_v.weight.lora_a", MIB)
    shard = companion("", "blk.31.ffn_down.weight", 2 * MIB)
    draft = header(block_count=2)
    whole = replace(DENSE, weights=(*DENSE.weights, shard), adapters=(adapter,), draft=draft)
    for on in (machine(), machine(64, 24)):
        bare, full = (planned(model, on) for model in (DENSE, replace(whole, projector=PROJECTOR)))
        added = full.devices[-1].weights_bytes - bare.devices[-1].weights_bytes
        assert added == GIB + 3 * MIB + draft.file_bytes


HEADED = replace(DENSE, head=DraftHead("eagle3", header("eagle3", block_count=1)))


def test_a_draft_head_is_counted_and_gives_way_to_gpu_layers():
    plain, drafting = (planned(m, machine(64, 24), ctx=4096, slots=1) for m in (DENSE, HEADED))
    assert (plain.draft_head, drafting.draft_head) == (None, "eagle3")
    assert drafting.devices[1].kv_bytes == plain.devices[1].kv_bytes * 33 // 32
    assert drafting.devices[1].weights_bytes == plain.devices[1].weights_bytes + 384 * MIB
    tight = machine(64, plain.vram_bytes[0] / GIB * 1.08)
    assert planned(HEADED, tight) == planned(DENSE, tight)
    asked = planned(HEADED, tight, draft="head.gguf")
    assert (asked.draft_head, asked.all_on_gpu) == ("eagle3", False)
    assert planned(HEADED, speculate=False) == planned(speculate=False)


def test_a_draft_head_costs_no_request_its_context():
    short, longest = planned(HEADED, machine(8)), planned(on=machine(8)).context_limit
    assert (short.draft_head, short.context_limit) == ("eagle3", longest)
    long = planned(HEADED, machine(8), needs=longest)
    assert (long.draft_head, long.context) == (None, longest)


def test_mtp_layers_take_memory_only_to_draft():
    model = parts("glm4moe", block_count=33, nextn_predict_layers=1)
    plans = [
        planned(each, ctx=4096, slots=1).devices[0]
        for each in (DENSE, model, replace(model, head=DraftHead("mtp")))
    ]
    assert [(ram.weights_bytes // MIB, ram.kv_bytes // MIB) for ram in plans] == [
        (4608, 512),
        (4608, 512),
        (4608 + 128, 512 + 16),
    ]


def test_a_refusal_says_what_would_fit():
    with pytest.raises(DoesNotFit, match=r"needs 2\d\.\d GiB of RAM.* of 8\.0 GiB") as refusal:
        planned(on=machine(8), ctx=131072)
    assert planned(on=machine(8), ctx=int(re.search(r"ctx=(\d+)", str(refusal.value))[1]))
    with pytest.raises(DoesNotFit, match=r"weights take 4\.5 GiB"):
        planned(on=machine(2))


@pytest.mark.parametrize(
    ("name", "gpus", "settings"),
    [
        ("ctx", (), {"ctx": 200_000}),
        ("gpu_layers", (), {"gpu_layers": 1}),
        ("main_gpu", (8,), {"main_gpu": 1}),
        ("main_gpu", (8, 8), {"main_gpu": 1, "tensor_split": [1, 1]}),
        ("tensor_split", (8,), {"tensor_split": [1, 1]}),
        ("tensor_split", (8, 8), {"tensor_split": [0, 0]}),
        ("kv_type", (), {"kv_type": "q8_0", "flash_attention": False}),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(name, gpus, settings):
    with pytest.raises(Unsupported, match=name) as refusal:
        planned(on=machine(64, *gpus), **settings)
    assert refusal.value.parameter == name


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("block_count", 0),
        ("block_count", 2**31),
        ("embedding_length", 0),
        ("context_length", None),
        ("attention__head_count", 0),
        ("attention__head_count_kv", 0),
        ("attention__head_count_kv", [8, 8]),
        ("feed_forward_length", "wide"),
        ("attention__key_length", -1),
    ],
)
def test_a_damaged_header_is_named(key, value):
    with pytest.raises(InvalidModel, match=key.replace("__", ".")):
        planned(parts(**{key: value}))


@st.composite
def situations(draw):
    architecture, keys = draw(st.sampled_from(list(KINDS.values())))
    model = parts(
        architecture,
        block_count=draw(st.integers(1, 60)),
        context_length=draw(st.sampled_from([256, 5000, 131072])),
        layer_bytes=draw(st.integers(1, 400)) * MIB,
        experts_bytes=draw(st.sampled_from([0, 0, 100, 700])) * MIB,
        kind=draw(st.sampled_from(["Q8_0", "Q4_K"])),
        **keys,
    )
    model = replace(model, projector=draw(st.sampled_from([None, None, PROJECTOR])))
    model = replace(model, head=draw(st.sampled_from([None, None, HEADED.head])))
    sizes = st.integers(0, 96).map(lambda quarters: quarters / 4)
    gpus = draw(st.lists(sizes, max_size=4))
    unified = len(gpus) == 1 and draw(st.booleans())
    choices = {"ctx": st.just(256), "slots": st.integers(1, 16), "flash_attention": st.booleans()}
    if gpus:
        choices["gpu_layers"] = st.integers(0, 70)
        shares = st.lists(st.integers(1, 3), min_size=len(gpus), max_size=len(gpus))
        spread = [("main_gpu", st.integers(0, len(gpus) - 1)), ("tensor_split", shares)]
        choices.update([draw(st.sampled_from(spread))])
    settings = LoadSettings(**draw(st.fixed_dictionaries({}, optional=choices)))
    needs = draw(st.sampled_from([0, 5000, 10**6]))
    return model, settings, needs, machine(2 * draw(sizes), *gpus, unified=unified)


@examples(max_examples=300)
@given(situations())
def test_no_plan_exceeds_a_device(situation):
    model, settings, needs, on = situation
    plan, problem = attempt(*situation)
    if problem:
        return
    assert plan.ram_bytes <= on.ram_bytes
    assert all(used <= gpu.free_bytes for used, gpu in zip(plan.vram_bytes, on.gpus, strict=True))
    # Each GPU in use keeps room for all of a head.
    heads = [plan.draft_head and model.head.header] * max(sum(map(bool, plan.tensor_split)), 1)
    files = [*model.weights, *filter(None, [model.projector, *heads])]
    assert sum(d.weights_bytes for d in plan.devices) == sum(file.file_bytes for file in files)
    assert plan.covers(needs)
    assert plan.context <= min(plan.tokens, plan.context_limit)
    assert (plan.context, plan.slots) == (
        settings.ctx or plan.context,
        settings.slots or plan.slots,
    )
    if settings.gpu_layers is not None:
        assert plan.gpu_layers == min(settings.gpu_layers, model.weights[0].get("block_count") + 1)


@examples(max_examples=300)
@given(situations(), st.lists(st.sampled_from([0, GIB // 4, 6 * GIB]), min_size=5, max_size=5))
def test_more_memory_never_gives_a_worse_plan(situation, extra):
    *rest, on = situation
    gpus = tuple(replace(g, free_bytes=g.free_bytes + extra[at]) for at, g in enumerate(on.gpus))
    before, problem = attempt(*situation)
    if problem:
        return
    after = fit(*rest, Machine(on.ram_bytes + extra[-1], on.cores, gpus))

    def merit(plan):
        """Beyond what is needed, the context gives way to a faster placement."""
        usual = defaults.CONTEXT if model.weights[0].architecture != "bert" else 512
        wanted = {0: usual, 5000: 8192}.get(needs, needs)
        return min(plan.context, wanted), plan.placement

    model, _, needs = rest
    assert after.context_limit >= before.context_limit
    assert merit(after) >= merit(before)
