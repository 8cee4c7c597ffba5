"""The `vllm-rocm` command."""

import sys


def main() -> None:
    try:
        from vllm_rocm._cli.app import app
    except ModuleNotFoundError as error:
        sys.exit(f"vllm-rocm needs {error.name}. In vllm_rocm's checkout, run: pip install '.[cli]'")
    app(prog_name="vllm-rocm")


if __name__ == "__main__":
    main()
