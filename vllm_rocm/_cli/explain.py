"""`vllm-rocm explain`."""

from collections.abc import Iterator
from typing import Annotated

import torch
import typer

from vllm_rocm import _cards, _library, _linear, _plan, _routing
from vllm_rocm._attention import HEAD_SIZES
from vllm_rocm._cards import Card
from vllm_rocm._cli import layers
from vllm_rocm._cli.common import Half, Json, Rows, show
from vllm_rocm._int4 import linear as int4
from vllm_rocm._tracing import TORCH, Route


def explain(
    arch: Annotated[str | None, typer.Option(help="Any arch. Without it: the GPU, with its tuning table.")] = None,
    config: layers.Config = None,
    shapes: layers.Shapes = None,
    tokens: layers.Tokens = None,
    dtype: Half = Half.bfloat16,
    group: layers.Int4 = 0,
    context: Annotated[int, typer.Option(min=1, max=2**29, help="The keys that attention sees.")] = 4096,
    as_json: Json = False,
) -> None:
    """Say which op and plan each layer gets, and why. Needs no GPU."""
    card, model = _card(arch), layers.gather(config, shapes)
    rows: Rows = []
    for n in tokens or [1]:
        if n > 2**20:
            raise typer.BadParameter(f"{n} is above 2^20", param_hint="--tokens")
        for name, shape, route, plans in _routes(card, model, n, dtype, group, context):
            plan = "; ".join(
                f"{p!r}, {p.blocks * p.slices} x {p.threads} threads, {p.lds_bytes} B of LDS" for p in plans
            )
            rows.append({"layer": name, "n": n, "shape": shape, "op": route.op, "reason": route.reason, "plan": plan})
    show(f"{card.arch.id}, {card.arch.compute_units} compute units, {dtype.value}", rows, as_json)


def _card(arch: str | None) -> Card:
    if (
        arch is None
        and _library.TARGET != "sim"
        and torch.cuda.is_available()
        and isinstance(found := _cards.gpu(0), Card)
    ):
        return found
    if arch is None:
        raise typer.BadParameter("there is no GPU to ask; name an arch, such as gfx1100", param_hint="--arch")
    try:
        return Card(_cards.find_arch(arch), "typical card", is_simulated=True)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--arch") from None


def _routes(
    card: Card, model: layers.Layers, n: int, dtype: Half, group: int, context: int
) -> Iterator[tuple[str, str, Route, list[_plan.Plan]]]:
    for layer in model.linears:
        size = layers.group_for(layer, group)
        route, plans = _int4(card, layer, n, dtype, size) if size else _dense(card, layer, n, dtype)
        yield layer.name, f"{layer.m} x {layer.k}" + (f", groups of {size}" if size else ""), route, plans
    for name, width in model.norms.items():
        yield (
            name,
            str(width),
            Route("rms_norm", "any width"),
            [_plan.norm_plan(card.arch, 0, dtype.value, dtype.value, n, width, True)],
        )
    if model.heads:
        q_heads, kv_heads, head = model.heads
        route, plans = Route(TORCH, f"the kernels take heads of {', '.join(map(str, HEAD_SIZES))}"), []
        if head in HEAD_SIZES:
            route = Route("paged_flash_attention", f"one sequence of {max(n, context)} keys")
            plans = _plan.attention_plans(
                card.arch, dtype.value, False, head, q_heads, kv_heads, 1, n, n, max(n, context)
            )
        yield "attention", f"{q_heads}/{kv_heads} heads of {head}", route, plans


def _dense(card: Card, layer: layers.Linear, n: int, dtype: Half) -> tuple[Route, list[_plan.Plan]]:
    route, plan = _routing.route(card.arch, n, layer.m, layer.k, dtype.dtype, layer.bias), None
    if route.op != TORCH:
        route, plan = _linear.tuned(card, route, dtype.value, n, layer.m, layer.k)
    if route.op == TORCH:
        return route, []
    return route, [plan or _plan.dense_plans(route.op, card.arch, dtype.value, n, layer.m, layer.k)[0]]


def _int4(card: Card, layer: layers.Linear, n: int, dtype: Half, group: int) -> tuple[Route, list[_plan.Plan]]:
    if n > int4.MAX_TOKENS:
        return int4.SLABS, []
    route, plan = int4.tuned(card, dtype.dtype, n, layer.m, layer.k, group, True)
    return route, [plan or int4.fused_plans(card.arch, dtype.dtype, n, layer.m, layer.k, group)[0]]
