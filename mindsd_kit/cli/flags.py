"""Flags that several commands share."""

from typing import Annotated

from typer import Option

Device = Annotated[str, Option(help="auto, cpu, cuda, cuda:1, npu, mps, ...")]
Dtype = Annotated[str, Option(help="auto, float32, float16 or bfloat16. auto is float32 on a CPU, else a half type.")]
Json = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
