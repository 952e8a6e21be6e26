"""PyTorch's eager equivalents of the cases in tests/operations/timings.cpp, each in every way that may be the fastest.

Reads operation_benchmark's lines for cases, and answers each with a line: the best seconds, or why there are none.
"""

import argparse
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
ROUND_SECONDS = 0.002
EPSILON = 1e-5
CHUNK = 64
RATE = 0.05  # Of a delta rule's decay.
GROUPED = hasattr(functional, "grouped_mm")  # Not in older versions.
Ways = list[Callable[[], Any]]


def normal(*shape: int, dtype: Any = torch.float32) -> Any:
    """Of a repeated run of draws, since drawing is slow on a CPU."""
    count = torch.Size(shape).numel()
    return torch.randn(65521).to(dtype).repeat(count // 65521 + 1)[:count].view(shape)


def backward(out: Any, *inputs: Any) -> Callable[[], Any]:
    return partial(torch.autograd.grad, out, inputs, normal(*out.shape, dtype=out.dtype), retain_graph=True)


def clamped_swiglu(gate: Any, up: Any, limit: float) -> Any:
    gate = gate.clamp(max=limit)
    return gate * (1.702 * gate).sigmoid() * (up.clamp(-limit, limit) + 1)


def in_turn(steps: Ways) -> Callable[[], Any]:
    return lambda: [step() for step in steps]


def chunked_delta_rule(q: Any, k: Any, v: Any, a: Any, b: Any) -> Any:
    """Of one text, in fp32 as transformers has it. q, k and v are [heads, tokens, size]; a and b lack the size."""
    dtype, tokens, group = v.dtype, v.shape[1], len(v) // len(k)
    q, k = (functional.normalize(x.float(), dim=-1).repeat_interleave(group, 0) for x in (q, k))
    log_decay, beta = -RATE * functional.softplus(a.float())[..., None], b.float().sigmoid()[..., None]
    q, k, v, log_decay, beta = (
        functional.pad(x, (0, 0, 0, -tokens % CHUNK)).unflatten(1, (-1, CHUNK)).transpose(0, 1)
        for x in (q * q.shape[-1] ** -0.5, k, v.float(), log_decay, beta)
    )
    total = log_decay.cumsum(2)
    decays = (total - total.mT).tril().exp().tril()
    solve = partial(torch.linalg.solve_triangular, beta * decays * (k @ k.mT), upper=False, unitriangular=True)
    state, outputs = v.new_zeros(k.shape[1], k.shape[-1], v.shape[-1]), []
    for values, keys, queries, scores, late_keys, decay in zip(
        solve(beta * v),
        solve(beta * total.exp() * k),
        q * total.exp(),
        decays * (q @ k.mT),
        k * decays[:, :, -1, :, None],
        total[:, :, -1:].exp(),
        strict=True,
    ):
        updates = values - keys @ state
        outputs.append(queries @ state + scores @ updates)
        state = decay * state + late_keys.mT @ updates
    return torch.cat(outputs, 1)[:, :tokens].to(dtype)


def text_lengths(pairs: list[list[int]]) -> list[int]:
    return [prompt + answer for prompt, *answers in pairs for answer in answers]


class Operations:
    """A method for each operation, which takes the case's sizes."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype

    def values(self, *shape: int) -> Any:
        return normal(*shape, dtype=self.dtype)

    def matmul(
        self, m: int, n: int, k: int, transpose_a: bool, transpose_b: bool, accumulate: bool, fp32_out: bool
    ) -> Ways:
        a = self.values(k, m).T if transpose_a else self.values(m, k)
        b = self.values(n, k).T if transpose_b else self.values(k, n)
        product = self.values(m, n)
        multiply = partial(torch.mm, a, b, out=product)
        if not fp32_out or self.dtype == torch.float32:
            return [partial(product.addmm_, a, b) if accumulate else multiply]
        out = normal(m, n)
        if accumulate:
            return [lambda: out.add_(multiply()), partial(torch.addmm, out, a, b, out_dtype=torch.float32)]
        return [lambda: out.copy_(multiply()), partial(torch.mm, a, b, out_dtype=torch.float32)]

    def grouped_matmul(self, experts: int, rows: int, n: int, k: int, product: str) -> Ways:
        weights = self.values(experts, n, k).mT if product == "forward" else self.values(experts, n, k)
        inputs = self.values(experts, rows, weights.shape[1])
        ends = torch.arange(1, experts + 1, dtype=torch.int32) * rows
        grouped = [partial(functional.grouped_mm, inputs.flatten(0, 1), weights, offs=ends)] if GROUPED else []
        return [in_turn([partial(torch.mm, *both) for both in zip(inputs, weights, strict=True)]), *grouped]

    def grouped_gradient(self, experts: int, rows: int, n: int, k: int, **_product: str) -> Ways:
        each = [self.matmul(n, k, rows, True, False, True, True) for _ in range(experts)]
        return [in_turn(list(steps)) for steps in zip(*each, strict=True)]

    def routed(self, logits: Any, top_k: int) -> tuple[Any, Any, Any]:
        """The probabilities, and each token's weights and experts."""
        probabilities = logits.softmax(1)
        weights, experts = probabilities.topk(top_k)
        return probabilities, weights / weights.sum(1, keepdim=True), experts

    def route(self, rows: int, experts: int, top_k: int, **_cols: int) -> Ways:
        logits, bounds = normal(rows, experts), torch.arange(experts + 1)

        def into_slots() -> Any:
            _, weights, picked = self.routed(logits, top_k)
            by_expert, order = picked.flatten().sort(stable=True)
            return torch.searchsorted(by_expert, bounds), order // top_k, weights.flatten()[order]

        return [into_slots]

    def route_backward(self, rows: int, experts: int, top_k: int, **_cols: int) -> Ways:
        logits = normal(rows, experts).requires_grad_()
        return [backward(self.routed(logits, top_k)[1], logits)]

    def router_usage(self, rows: int, experts: int, top_k: int, **_cols: int) -> Ways:
        (probabilities, _, picked), shares = self.routed(normal(rows, experts), top_k), normal(rows)
        total, flat, each = normal(experts), picked.flatten(), shares.repeat_interleave(top_k)
        return [lambda: (shares @ probabilities, total.index_add_(0, flat, each))]

    def combine(self, rows: int, cols: int, top_k: int, **_experts: int) -> Ways:
        outputs, weights = self.values(rows * top_k, cols), self.values(rows, top_k)
        slots = torch.randperm(rows * top_k).view(rows, top_k)
        return [
            lambda: torch.bmm(weights[:, None], outputs[slots]),
            partial(functional.embedding_bag, slots, outputs, mode="sum", per_sample_weights=weights),
        ]

    def grouped_dropout(self, rows: int, cols: int, top_k: int, **_experts: int) -> Ways:
        return self.dropout(rows * top_k, cols)

    def attention(
        self, pairs: list[list[int]], heads: int, kv_heads: int, head_size: int
    ) -> list[list[tuple[Any, ...]]]:
        """Each way is a list of calls and their inputs: one for each text, or one for each row with a mask."""

        def call(length: int, **mask: Any) -> tuple[Any, ...]:
            inputs = [
                self.values(1, count, length, head_size).requires_grad_() for count in (heads, kv_heads, kv_heads)
            ]
            return partial(functional.scaled_dot_product_attention, *inputs, enable_gqa=True, **mask), *inputs

        def shared_prompt(lengths: list[int]) -> Any:
            part = torch.repeat_interleave(torch.tensor(lengths))
            return ((part[:, None] == part) | (part == 0)).tril()

        texts = [call(length, is_causal=True) for length in text_lengths(pairs)]
        return [texts, [call(sum(lengths), attn_mask=shared_prompt(lengths)) for lengths in pairs]]

    def attention_forward(self, **sizes: Any) -> Ways:
        if "pairs" not in sizes:
            return self.decode(**sizes)
        return [in_turn([attend for attend, *_ in calls]) for calls in self.attention(**sizes)]

    def attention_backward(self, **sizes: Any) -> Ways:
        return [
            in_turn([backward(attend(), *inputs) for attend, *inputs in calls]) for calls in self.attention(**sizes)
        ]

    def decode(self, rows: int, keys: int, heads: int, kv_heads: int, head_size: int) -> Ways:
        q, k, v = self.values(rows, heads, 1, head_size), *(self.values(rows, kv_heads, keys, head_size) for _ in "kv")
        attend = functional.scaled_dot_product_attention
        return [partial(attend, q, k, v, enable_gqa=True), partial(attend, q.view(rows, kv_heads, -1, head_size), k, v)]

    def convolutions(self, pairs: list[list[int]], channels: int, width: int) -> list[tuple[Any, ...]]:
        """A call and its inputs for each text."""

        def convolve(x: Any, weight: Any) -> Any:
            return functional.silu(functional.conv1d(x, weight, padding=width - 1, groups=channels)[..., : 1 - width])

        weight = self.values(channels, 1, width).requires_grad_()
        texts = [self.values(1, channels, length).requires_grad_() for length in text_lengths(pairs)]
        return [(partial(convolve, x, weight), x, weight) for x in texts]

    def convolution_forward(self, **sizes: Any) -> Ways:
        return [in_turn([call for call, *_ in self.convolutions(**sizes)])]

    def convolution_backward(self, **sizes: Any) -> Ways:
        return [in_turn([backward(call(), *inputs) for call, *inputs in self.convolutions(**sizes)])]

    def delta_rules(self, pairs: list[list[int]], key_heads: int, heads: int, size: int) -> list[tuple[Any, ...]]:
        """A call and its inputs for each text."""
        calls = []
        for length in text_lengths(pairs):
            shapes = [(count, length, size) for count in (key_heads, key_heads, heads)] + [(heads, length)] * 2
            inputs = [self.values(*shape).requires_grad_() for shape in shapes]
            calls.append((partial(chunked_delta_rule, *inputs), *inputs))
        return calls

    def delta_rule_forward(self, **sizes: Any) -> Ways:
        if "pairs" not in sizes:
            return self.delta_rule_step(**sizes)
        return [torch.no_grad()(in_turn([call for call, *_ in self.delta_rules(**sizes)]))]

    def delta_rule_backward(self, **sizes: Any) -> Ways:
        return [in_turn([backward(call(), *inputs) for call, *inputs in self.delta_rules(**sizes)])]

    def delta_rule_step(self, rows: int, key_heads: int, heads: int, size: int) -> Ways:
        count = rows * heads
        states, v = normal(count, size, size), self.values(count, 1, size)
        q_and_k, (a, b) = self.values(2, rows * key_heads, 1, size), self.values(2, count, 1, 1)

        def step() -> Any:
            q, k = functional.normalize(q_and_k.float(), dim=-1).repeat_interleave(heads // key_heads, 1)
            states.mul_((-RATE * functional.softplus(a.float())).exp())
            states.baddbmm_(k.mT, b.sigmoid() * (v - k @ states))
            return (q @ states * size**-0.5).to(self.dtype)

        return [step]

    def zero(self, rows: int, cols: int) -> Ways:
        return [self.values(rows, cols).zero_]

    def copy(self, rows: int, cols: int, source: str) -> Ways:
        return [partial(self.values(rows, cols).copy_, normal(rows, cols, dtype=TYPES[source]))]

    def scale(self, rows: int, cols: int) -> Ways:
        return [partial(self.values(rows, cols).addcmul_, self.values(rows, cols), self.values(rows, 1), value=0.5)]

    def row_dots(self, rows: int, cols: int) -> Ways:
        a, b = self.values(rows, cols), self.values(rows, cols)
        return [partial(torch.linalg.vecdot, a, b), partial(torch.bmm, a[:, None], b[:, :, None])]

    def dropout(self, rows: int, cols: int) -> Ways:
        return [partial(functional.dropout, self.values(rows, cols), 0.05)]

    def add_bias(self, rows: int, cols: int, experts: int = 0, top_k: int = 1) -> Ways:
        if experts:
            out, biases = self.values(rows * top_k, cols), self.values(experts, cols)
            index = torch.arange(len(out)) * experts // len(out)
            return [lambda: out.add_(biases[index])]
        return [partial(self.values(rows, cols).add_, self.values(cols))]

    def sum_rows(self, rows: int, cols: int, experts: int = 0, top_k: int = 1) -> Ways:
        out, summed = normal(cols), self.values(rows * top_k, cols)
        if experts:
            sums, index = normal(experts, cols), torch.arange(len(summed)) * experts // len(summed)
            return [lambda: sums.index_add_(0, index, summed.float())]
        return [lambda: out.add_(summed.sum(0))]

    def gather_rows(self, rows: int, cols: int) -> Ways:
        index = torch.randint(rows, [rows])
        return [partial(torch.index_select, self.values(rows, cols), 0, index, out=self.values(rows, cols))]

    def scatter_add_rows(self, rows: int, cols: int, out_rows: int) -> Ways:
        out, added, index = normal(out_rows, cols), self.values(rows, cols), torch.randint(out_rows, [rows])
        return [lambda: out.index_add_(0, index, added.float())]

    def norm_forward(self, rows: int, cols: int) -> Ways:
        residual, branch, weight = normal(rows, cols), self.values(rows, cols), normal(cols)
        return [lambda: functional.rms_norm(residual + branch, [cols], weight, EPSILON).to(self.dtype)]

    def norm_backward(self, rows: int, cols: int) -> Ways:
        stream, weight, total = normal(rows, cols).requires_grad_(), normal(cols).requires_grad_(), normal(rows, cols)
        gradients = backward(functional.rms_norm(stream, [cols], weight, EPSILON).to(self.dtype), stream, weight)
        return [lambda: total.add_(gradients()[0]).to(self.dtype)]

    def head_norm_forward(self, rows: int, cols: int, head_size: int) -> Ways:
        heads = self.values(rows * cols // head_size, head_size)
        return [partial(functional.rms_norm, heads, [head_size], self.values(head_size), EPSILON)]

    def head_norm_backward(self, rows: int, cols: int, head_size: int) -> Ways:
        heads = self.values(rows * cols // head_size, head_size).requires_grad_()
        weight = self.values(head_size).requires_grad_()
        return [backward(functional.rms_norm(heads, [head_size], weight, EPSILON), heads, weight)]

    def rotary(self, rows: int, cols: int, head_size: int) -> Ways:
        heads = self.values(rows, cols // head_size, head_size)
        cosines, signed_sines = self.values(rows, 1, head_size), self.values(rows, 1, head_size)
        return [lambda: (heads * cosines).addcmul_(heads.roll(head_size // 2, -1), signed_sines)]

    def merge_sinks(self, rows: int, cols: int, head_size: int) -> Ways:
        heads = cols // head_size
        out, sums, sinks = self.values(rows, heads, head_size), normal(rows, heads, 1), normal(heads, 1)
        return [lambda: ((sums - sinks).sigmoid().to(self.dtype) * out, torch.logaddexp(sums, sinks))]

    def sink_gradient(self, rows: int, cols: int, head_size: int) -> Ways:
        heads = cols // head_size
        out, gradient = self.values(rows, heads, head_size), self.values(rows, heads, head_size)
        sums, sinks = normal(rows, heads), normal(heads)
        return [lambda: ((sinks - sums).exp() * torch.linalg.vecdot(out, gradient)).sum(0)]

    def activation_forward(self, rows: int, cols: int, limit: float = 0) -> Ways:
        gate, up = self.values(rows, 2 * cols).chunk(2, 1)
        return [partial(clamped_swiglu, gate, up, limit) if limit else lambda: functional.silu(gate).mul_(up)]

    def activation_backward(self, rows: int, cols: int, limit: float = 0) -> Ways:
        gate, up = self.values(rows, cols).requires_grad_(), self.values(rows, cols).requires_grad_()
        return [backward(clamped_swiglu(gate, up, limit) if limit else functional.silu(gate) * up, gate, up)]

    def logit_statistics(self, rows: int, cols: int) -> Ways:
        logits, labels = normal(rows, cols), torch.randint(cols, [rows])
        return [partial(functional.cross_entropy, logits, labels, reduction="none"), partial(logits.logsumexp, 1)]

    def logit_gradient(self, rows: int, cols: int) -> Ways:
        logits, labels = normal(rows, cols).requires_grad_(), torch.randint(cols, [rows])
        gradients = backward(functional.cross_entropy(logits, labels, reduction="none"), logits)
        raw, weights = logits.detach(), normal(rows, 1)
        return [
            lambda: gradients()[0].to(self.dtype),
            lambda: raw.softmax(1).mul_(weights).scatter_add_(1, labels[:, None], weights).to(self.dtype),
        ]

    def divergence_statistics(self, rows: int, cols: int) -> Ways:
        student, teacher, sums = normal(rows, cols), normal(rows, cols), normal(2, rows, 1)
        return [
            lambda: functional.kl_div(teacher - sums[0], student - sums[1], reduction="none", log_target=True).sum(1)
        ]

    def divergence_gradient(self, rows: int, cols: int) -> Ways:
        student, teacher = normal(rows, cols).requires_grad_(), normal(rows, cols).log_softmax(1)
        terms = functional.kl_div(teacher, student.log_softmax(1), reduction="none", log_target=True)
        gradients = backward(terms.sum(1), student)
        return [lambda: gradients()[0].to(self.dtype)]

    def sample_logits(self, rows: int, cols: int) -> Ways:
        logits, noise = normal(rows, cols), normal(rows, cols)
        return [
            lambda: torch.multinomial(logits.softmax(1), 1),
            lambda: (logits - noise.uniform_().log_().neg_().log_()).argmax(1),
        ]

    def sum_squares(self, rows: int, cols: int) -> Ways:
        gradient = normal(rows * cols)
        return [partial(torch.linalg.vector_norm, gradient), partial(torch.dot, gradient, gradient)]

    def adamw(self, rows: int, cols: int) -> Ways:
        """With the rounded copy, but without zeroing the gradient, which PyTorch would free."""
        master, rounded = normal(rows * cols), self.values(rows * cols)
        master.grad = normal(rows * cols)
        step = torch.optim.AdamW([master], fused=True).step
        return [step if self.dtype == torch.float32 else in_turn([step, partial(rounded.copy_, master)])]


def seconds_per_run(way: Callable[[], Any], device: str, seconds: float) -> float:
    """In the rounds of operation_benchmark."""

    def time_round(runs: int) -> float:
        start = time.perf_counter()
        for _ in range(runs):
            way()
        if device == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / runs

    time_round(1)
    best, end, rounds = time_round(1), time.perf_counter() + seconds, 0
    while seconds > 0 and (rounds < 2 or time.perf_counter() < end):
        best, rounds = min(best, time_round(1 + int(ROUND_SECONDS / best))), rounds + 1
    return best


def measure(case: dict[str, Any], device: str, seconds: float) -> dict[str, Any]:
    operation, precision, _ = case["name"].split("/")
    if not hasattr(Operations, operation):
        return {"reason": "PyTorch has no equivalent"}
    times, refusal = [], ""
    try:
        ways = getattr(Operations(TYPES[precision]), operation)(**case["sizes"])
    except RuntimeError as error:  # Such as a lack of memory.
        ways, refusal = [], str(error)
    for way in ways:
        try:
            times.append(seconds_per_run(way, device, seconds))
        except (RuntimeError, TypeError) as error:  # Not on this device, or not in this version.
            refusal = str(error)
    return (
        {"seconds": min(times)}
        if times
        else {"reason": "PyTorch failed: " + refusal.partition("\n")[0], "failed": True}
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--seconds", type=float, required=True)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.set_default_device(arguments.device)
    for line in sys.stdin:
        print(json.dumps(measure(json.loads(line), arguments.device, arguments.seconds)), flush=True)


if __name__ == "__main__":
    main()
