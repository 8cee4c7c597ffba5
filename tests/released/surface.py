"""Describes what programs can depend on: signatures, schemas, flags, JSON fields and the names in a trace."""

import dataclasses
import inspect
import json

import torch
import typer.main
from typer.testing import CliRunner

import vllm_rocm
from vllm_rocm._cli.app import app

WEIGHTS = (vllm_rocm.Int4Weight, vllm_rocm.Fp8Weight, vllm_rocm.Mxfp4Weight)


def members(kind):
    """The public ones that our own classes define."""
    ours = [owner for owner in kind.__mro__ if owner.__module__.startswith("vllm_rocm.")]
    return {name: getattr(kind, name) for owner in ours for name in vars(owner) if not name.startswith("_")}


def parameters(function):
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)]
        for p in inspect.signature(function).parameters.values()
    ]


def signatures():
    found = {}
    for name in vllm_rocm.__all__:
        value = getattr(vllm_rocm, name)
        if inspect.isfunction(value):
            found[name] = parameters(value)
    for kind in WEIGHTS:
        for name, value in members(kind).items():
            found[f"{kind.__name__}.{name}"] = parameters(value) if callable(value) else []
    for kind in (vllm_rocm.Route, type(vllm_rocm.plan_attention("gfx942", 64, torch.float16))):
        found[kind.__name__] = [[field.name] for field in dataclasses.fields(kind)]
    return found


def schemas():
    """Of the raw ops."""
    every = torch._C._jit_get_all_schemas()
    return {schema.name: str(schema) for schema in every if schema.name.startswith("_rocm_C::")}


def flags():
    commands = typer.main.get_command(app).commands
    return {
        f"{name} {flag}": str(getattr(option.default, "value", option.default))
        for name, command in commands.items()
        for option in command.params
        for flag in (*option.opts, *option.secondary_opts)
    }


def run_json(*arguments):
    return json.loads(CliRunner().invoke(app, [*arguments, "--json"]).stdout)


def json_fields():
    check = run_json("check", "--simulate", "gfx1030")
    explain = run_json("explain", "--arch", "gfx942", "--shape", "64x64")
    generate = run_json("generate", "--simulate", "gfx1030", "--prompt", "Hi", "--max-new-tokens", "1")
    return {
        "check": list(check),
        "check results": list(check["results"][0]),
        "check families": sorted({result["family"] for result in check["results"]}),
        "explain": list(explain),
        "explain rows": list(explain["rows"][0]),
        "generate": list(generate),
        "generate runs": list(generate["runs"][0]),
    }


def trace_names(arch):
    x = torch.ones(40, 128, dtype=torch.float16)
    quantized = vllm_rocm.Int4Weight.from_float(x)
    q = x[:2].view(2, 1, 128)
    k_cache, v_cache = torch.zeros(2, 1, 16, 1, 128, dtype=torch.float16)
    indices = [torch.tensor(values, dtype=torch.int32) for values in ([[0]], [0, 2], [2])]
    with vllm_rocm.simulate(arch), vllm_rocm.trace() as calls:
        for n in (1, 4, 16, 40):
            vllm_rocm.linear(x[:n], x)
            vllm_rocm.linear(x[:n].bfloat16(), x[:8].bfloat16())
            vllm_rocm.int4_linear(x[:n], quantized)
        vllm_rocm.int4_linear(x.float(), quantized)
        vllm_rocm.rms_norm(x)
        vllm_rocm.gated_rms_norm(x, x)
        vllm_rocm.fused_add_rms_norm(x.clone(), x.clone())
        vllm_rocm.write_kv_cache(q, q, k_cache, v_cache, torch.arange(2))
        vllm_rocm.paged_attention(q, k_cache, v_cache, *indices, 2, 2)
    return [call.op for call in calls]
