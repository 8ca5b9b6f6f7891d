import contextlib
import os
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from corral.core.errors import InvalidModel, ModelNotFound
from corral.gguf.encoding import encode_header, encode_value
from corral.gguf.formats import TENSOR_TYPES
from corral.gguf.header import Tensor, parse_header, read_header

SCALARS = {
    "uint8": 200,
    "int8": -100,
    "uint16": 60_000,
    "int16": -30_000,
    "uint32": 4_000_000_000,
    "int32": -2_000_000_000,
    "uint64": 1 << 63,
    "int64": -(1 << 62),
    "float32": 0.25,
    "float64": 0.1,
    "bool": True,
    "string": "naïve 模型",
}


def write(path, tokens=("a", "", "é"), alignment=None):
    writer = gguf.GGUFWriter(path, "llama")
    if alignment:
        writer.add_custom_alignment(alignment)
    writer.add_block_count(2)
    for kind, value in SCALARS.items():
        getattr(writer, f"add_{kind}")(f"test.{kind}", value)
    writer.add_token_list(list(tokens))
    writer.add_token_types([index % 6 for index in range(len(tokens))])
    writer.add_tensor("norm", np.arange(5, dtype=np.float32))
    q8 = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor("matrix", gguf.quantize(np.ones((8, 64), np.float32), q8), raw_dtype=q8)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def parse(data, size=None):
    return parse_header(lambda at, length: data[at : at + length], size or len(data), "m.gguf")


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return write(tmp_path_factory.mktemp("gguf") / "m.gguf").read_bytes()


@pytest.mark.parametrize("alignment", [None, 16])
def test_agrees_with_the_reference_reader(tmp_path, alignment):
    path = write(tmp_path / "m.gguf", alignment=alignment)
    header = read_header(path)
    assert (header.architecture, header.file_bytes) == ("llama", path.stat().st_size)
    assert (header.get("block_count"), header.get("absent", 7)) == (2, 7)
    assert {kind: header.metadata[f"test.{kind}"] for kind in SCALARS} == SCALARS
    assert header.metadata["tokenizer.ggml.tokens"] == ["a", "", "é"]
    assert [(t.name, t.shape, t.type, t.size_bytes, t.offset) for t in header.tensors] == [
        (t.name, tuple(t.shape), t.tensor_type.name, t.n_bytes, t.data_offset)
        for t in gguf.GGUFReader(path).tensors
    ]


def test_type_sizes_agree_with_the_gguf_package():
    theirs = {int(kind): (kind.name, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    # The package still counts Q8_1's two scales as 32-bit floats. In ggml they have 16 bits.
    theirs[9] = ("Q8_1", 32, 36)
    assert {number: TENSOR_TYPES[number] for number in theirs} == theirs


def test_a_large_vocabulary_takes_few_reads_and_outlives_its_source(tmp_path):
    tokens = [f"tökén{index}" for index in range(70_000)]
    data = write(tmp_path / "m.gguf", tokens).read_bytes()
    reads = []

    def read(offset, length):
        reads.append((offset, length))
        return data[offset : offset + length]

    metadata = parse_header(read, len(data), "m.gguf").metadata
    assert len(metadata["tokenizer.ggml.tokens"]) == len(tokens)
    assert list(metadata["tokenizer.ggml.tokens"]) == tokens
    assert metadata["tokenizer.ggml.token_type"][-2:] == [2, 3]
    assert len(reads) == 3
    assert sum(length for _, length in reads) == len(data)


def test_reading_needs_no_heavy_import():
    code = "import sys, corral.gguf.header; sys.exit(bool({'numpy', 'gguf'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def one_key(value):
    return b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k" + value


def tensors(*entries):
    """A file of tensors, each given as (one-letter name, row length, type, offset)."""
    listed = b"".join(struct.pack("<QcIQIQ", 1, name, 1, *rest) for name, *rest in entries)
    return b"GGUF" + struct.pack("<IQQ", 3, len(entries), 0) + listed + bytes(256)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf\r\n<!DOCTYPE html><html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS pointer"),
        (b'{"error": "Entry not found"}', "JSON"),
        (struct.pack("<Q", ord("<")) + b'{"a": {}}', "safetensors"),
        (b"\x7fELF" + bytes(60), "not a GGUF file"),
        (b"GGUF" + struct.pack("<IQQ", 4, 0, 0), "version 4"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0), "claims"),
        (one_key(struct.pack("<I", 13)), "unknown type 13"),
        (one_key(struct.pack("<IQ", 8, 1 << 63)), "runs past its end"),
        (one_key(struct.pack("<IIQ", 9, 6, 1 << 62)), "runs past its end"),
        (one_key(struct.pack("<IIQ", 9, 8, 1 << 62)), "claims an array"),
        (one_key(struct.pack("<IIQQ", 9, 8, 2, (1 << 64) - 1)), "runs past its end"),
        (tensors((b"a", 8, 31, 0)), "type 31"),
        (tensors((b"a", 8, 8, 0)), "not whole Q8_0 blocks"),
        (tensors((b"a", 8, 0, 0), (b"a", 8, 0, 32)), "appears twice"),
        (tensors((b"a", 8, 0, 0), (b"b", 8, 0, 0)), "out of place"),
        (tensors((b"a", 1 << 62, 0, 0)), "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, data, cause):
    (tmp_path / "m.gguf").write_bytes(data)
    with pytest.raises(InvalidModel, match=f"m.gguf .*{cause}"):
        read_header(tmp_path / "m.gguf")


def test_a_huge_file_cannot_make_the_reader_hold_it_all():
    with pytest.raises(InvalidModel, match="header claims over"):
        parse(one_key(struct.pack("<IQ", 8, 1 << 35)) + bytes(256), size=1 << 36)


def test_a_file_that_shrinks_while_it_is_read(sample):
    with pytest.raises(InvalidModel, match="while being read"):
        parse(sample[:300], size=len(sample))


def test_a_missing_file_and_a_pipe(tmp_path):
    with pytest.raises(ModelNotFound):
        read_header(tmp_path / "m.gguf")
    os.mkfifo(tmp_path / "m.gguf")
    with pytest.raises(InvalidModel, match="not a regular file"):
        read_header(tmp_path / "m.gguf")


def test_every_cut_is_noticed(sample):
    for length in range(4, len(sample)):
        with pytest.raises(InvalidModel, match="cut short"):
            parse(sample[:length])


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 700), st.binary(min_size=1, max_size=8)), max_size=4))
def test_damage_gives_a_typed_error_or_tensors_inside_the_file(sample, patches):
    data = bytearray(sample)
    for at, patch in patches:
        data[at : at + len(patch)] = patch
    with contextlib.suppress(InvalidModel):
        assert all(t.offset + t.size_bytes <= len(data) for t in parse(bytes(data)).tensors)


@given(
    st.dictionaries(
        st.text(min_size=1),
        st.one_of(
            [
                st.booleans(),
                st.text(),
                st.integers(0, 2**32 - 1),
                st.floats(width=32, allow_nan=False),
            ]
            + [
                st.lists(item)
                for item in (st.booleans(), st.text(), st.integers(-(2**31), 2**31 - 1))
            ]
        ),
    )
)
def test_an_encoded_header_reads_back_with_each_values_place(metadata):
    tensors = [Tensor("a", (3,), "F16", 6, 0), Tensor("b", (32, 2), "Q8_0", 68, 0)]
    values = {key: encode_value(value) for key, value in metadata.items()}
    content = encode_header(values, tensors) + bytes(32 + 68)
    header = parse_header(lambda at, size: content[at : at + size], len(content), "It")
    assert header.metadata == metadata
    assert {key: content[span.start : span.stop] for key, span in header.spans.items()} == values
    assert [(t.name, t.shape, t.type) for t in header.tensors] == [
        (t.name, t.shape, t.type) for t in tensors
    ]
