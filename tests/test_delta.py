"""The difference of two models, to bytes and back."""

import contextlib
import hashlib
import tracemalloc

import numpy as np
import pytest
import torch
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st

from peer.wire.buffers import copy_of
from peer.wire.delta import PIECE_WORDS, Delta
from peer.wire.layout import BadPayloadError
from peer.wire.tensors import layout_of, pack, processor_on, unpack
from tests.test_update import DEVICES
from tests.test_wire import DTYPES, SHAPES

SEED = [0, 1]
compress = zstandard.ZstdCompressor(
    compression_params=zstandard.ZstdCompressionParameters(window_log=17)
).compress


class Hop:
    """From a visit that went from `before` to `after`, over a link that last saw `reference`."""

    def __init__(self, before, after, reference=None, trained=None, coarseness=1.0, seed=SEED):
        self.layout = layout = layout_of(after)
        self.delta, self.reference = Delta(layout), pack(reference or before, layout)
        weights = pack(after, layout)
        names = after if trained is None else trained
        grain = self.delta.grain_after_visit(pack(before, layout), weights, b"", names, coarseness)
        self.sent, self.weights, decoded = (
            (weights, grain),
            *(copy_of(self.reference) for _ in "ab"),
        )
        self.coded = self.delta.encode(weights, grain, self.weights, seed)
        assert self.delta.decode(self.coded.payload, decoded, seed) == self.coded
        assert decoded == self.weights
        self.arrived = unpack(self.weights, layout)
        self.bits = 8 * len(self.coded.payload) / sum(t.numel() for t in after.values())


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@given(
    st.lists(st.tuples(st.sampled_from(DTYPES), SHAPES, st.booleans()), max_size=6),
    st.sampled_from([0, 1e-30, 1e-6, 1, 1e6, 1e30]),
)
def test_trained_values_arrive_within_half_a_step_and_all_others_exactly(specs, change):
    torch.manual_seed(0)
    specs = {"w": (torch.float32, [3], True)} | {f"t{i}": spec for i, spec in enumerate(specs)}
    noise = {name: torch.rand(3, *shape).double() for name, (_, shape, _) in specs.items()}
    reference, before, after = (
        {name: make(noise[name]).to(dtype) for name, (dtype, _, _) in specs.items()}
        for make in (lambda n: n[0], lambda n: n[1], lambda n: n[1] + change * n[2])
    )
    trained = [name for name, (_, _, is_trained) in specs.items() if is_trained]
    arrived = Hop(before, after, reference, trained).arrived
    for name, tensor in after.items():
        rounded = name in trained and tensor.dtype in (torch.float32, torch.float64)
        bound = 0.63 * change + 3e-7 * (1 + change) if rounded and change else 0
        torch.testing.assert_close(arrived[name], tensor, rtol=0, atol=bound)


@pytest.mark.parametrize("value", [0.01, 0.3, -0.5, 7.77])
def test_the_error_has_no_bias_and_the_same_spread_for_every_value(value):
    after = {"w": torch.full((200_000,), value)}
    hop = Hop({"w": after["w"] - 1}, after, reference={"w": torch.zeros(200_000)})
    error = (hop.arrived["w"] - value).double()
    assert abs(error.mean()) < 4 * (12 * len(error)) ** -0.5
    assert error.var() == pytest.approx(1 / 12, rel=0.01)


def test_each_hop_draws_its_own_dither():
    before, after = ({"w": torch.randn(10_000)} for _ in "ab")
    errors = [Hop(before, after, seed=[0, hop]).arrived["w"] - after["w"] for hop in (1, 2)]
    assert abs(np.corrcoef(errors)[0, 1]) < 0.04


@pytest.mark.parametrize("coarseness", [0.001, 0.1, 0.3, 0.6])
def test_the_payload_is_close_to_the_entropy(coarseness):
    before, after = {"w": torch.zeros(100_000)}, {"w": torch.randn(100_000)}
    entropy_bits = np.log2(2 * np.pi * np.e * (1 / coarseness**2 + 1 / 12)) / 2
    assert entropy_bits < Hop(before, after, coarseness=coarseness).bits < entropy_bits + 0.12


def test_what_has_not_changed_stays_as_it_is_and_costs_next_to_nothing():
    before = {"words": torch.randn(5000, 20), "frozen": torch.randn(100_000)}
    after = {name: tensor.clone() for name, tensor in before.items()}
    after["words"][::100] += torch.randn(50, 20)
    hop = Hop(before, after)
    assert torch.equal(hop.arrived["words"][1::100], before["words"][1::100])
    assert hop.bits < 0.05


def test_infinite_values_and_tied_tensors_arrive_whole():
    before, after = ({"a": w, "b": w, "mask": torch.randn(9)} for w in torch.randn(2, 50))
    before["mask"][0] = after["mask"][0] = -torch.inf
    arrived = Hop(before, after).arrived
    assert torch.equal(arrived["mask"], after["mask"])
    assert torch.equal(arrived["a"], arrived["b"])


def test_a_tensor_far_from_its_reference_goes_exactly_and_its_neighbours_do_not():
    before = {name: torch.randn(3000) for name in "abc"}
    after = {name: tensor + 1e-3 * torch.randn(3000) for name, tensor in before.items()}
    reference = {name: tensor.clone() for name, tensor in before.items()}
    before["b"][0] = after["b"][0] = 1e6
    arrived = Hop(before, after, reference).arrived
    assert [torch.equal(arrived[name], after[name]) for name in "abc"] == [False, True, False]


@pytest.mark.parametrize("device", DEVICES)
def test_torch_codes_to_the_same_bits_as_numpy_across_pieces(device):
    sizes = {"small": 7, "large": 2 * PIECE_WORDS + 5, "frozen": 50, "next": 3000}
    before, after, reference = ({n: torch.randn(size) for n, size in sizes.items()} for _ in "abc")
    after["next"][:100], reference["large"][-1] = reference["next"][:100], 500
    hop = Hop(before, after, reference, trained=["small", "large", "next"])
    assert (hop.arrived["large"] - after["large"]).abs().max() < 1
    delta = Delta(hop.layout, processor_on(torch.device(device)))
    assert delta.encode(*hop.sent, encoded := copy_of(hop.reference), SEED) == hop.coded
    delta.decode(hop.coded.payload, decoded := copy_of(hop.reference), SEED)
    assert encoded == decoded == hop.weights


def test_coding_takes_no_memory_that_grows_with_the_model():
    hop = Hop(*({"w": torch.randn(10**7)} for _ in "ab"))
    base = copy_of(hop.reference)
    tracemalloc.start()
    payload = hop.delta.encode(*hop.sent, base, SEED).payload
    hop.delta.decode(payload, base, SEED)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1.2 * len(payload) + 5 * 2**20


def test_any_number_of_relays_adds_a_third_to_the_noise():
    before, after = {"w": torch.zeros(50_000)}, {"w": torch.randn(50_000)}
    hop = Hop(before, after)
    weights, grain = hop.weights, hop.coded.grain
    for relay in range(2, 60):
        held, weights = weights, copy_of(hop.reference)
        grain = hop.delta.encode(held, grain, weights, [0, relay]).grain
    noise = (unpack(weights, hop.layout)["w"] - after["w"]).var()
    assert noise / (hop.arrived["w"] - after["w"]).var() == pytest.approx(4 / 3, rel=0.03)


def test_any_processor_rebuilds_the_bits_that_the_format_prescribes():
    """In plain Python, whose float64 result rounds to that of a single float32 operation."""
    reference, step = np.arange(-20, 20, dtype="<f4") / 7, np.float32(0.013)
    symbols = [(7 * index) % 23 for index in range(40)]
    payload = compress(step.tobytes() + np.float32(0.75).tobytes() + bytes([1, *symbols]))
    raw = np.random.PCG64([*SEED, 0]).random_raw(10).tolist()
    levels = [word >> shift & 0xFFFF for word in raw for shift in (0, 16, 32, 48)]

    def rounded(value):
        return float(np.float32(value))

    expected = []
    for old, symbol, level in zip(reference.tolist(), symbols, levels, strict=True):
        count = -(symbol + 1) // 2 if symbol % 2 else symbol // 2 - 1
        dither = (level - 65536 * (level >= 32768) + 0.5) / 65536
        change = rounded(rounded(count - dither) * float(step))
        expected.append(rounded(0.75 * old) + change if symbol else old)
    delta = Delta(layout_of({"w": torch.zeros(40)}))
    delta.decode(payload, weights := copy_of(reference.tobytes()), SEED)
    assert weights == np.array(expected, "<f4").tobytes()
    assert hashlib.sha256(weights).hexdigest()[:16] == "7ba099e736a1a5ec"  # and NumPy's generator


@settings(max_examples=300, deadline=1000)
@given(st.lists(st.tuples(st.integers(0, 200), st.binary(max_size=4)), max_size=3), st.booleans())
def test_a_mangled_payload_is_refused_or_decodes(edits, inside):
    torch.manual_seed(0)
    before, after = ({"w": torch.randn(9), "n": torch.randint(999, (3,))} for _ in "ab")
    hop = Hop(before, after)
    content = bytearray(
        zstandard.decompress(hop.coded.payload, 999) if inside else hop.coded.payload
    )
    for position, replacement in edits:
        position %= len(content)
        content[position : position + 1] = replacement
    payload = compress(content) if inside else bytes(content)
    with contextlib.suppress(BadPayloadError):
        assert len(hop.delta.decode(payload, copy_of(hop.reference), SEED).grain) == 2 * 4


def test_a_payload_that_would_expand_without_bound_is_refused_in_little_memory():
    delta, bomb = Delta(layout_of({"w": torch.zeros(50_000)})), compress(bytes(10**8))
    tracemalloc.start()
    with pytest.raises(BadPayloadError, match="expands past"):
        delta.decode(bomb, copy_of(bytes(200_000)), SEED)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 2 * 10**6
