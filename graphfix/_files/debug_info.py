"""Gives nodes the source lines that a GraphDebugInfo holds for them."""

import functools
from typing import Any, NamedTuple

from graphfix._ir.graph import Module


class Frame(NamedTuple):
    filename: str
    lineno: int
    name: str


def attach_traces(module: Module, info: Any) -> None:
    files = {index: name for index, name in enumerate(info.files) if str(name).endswith((".py", ">"))}

    def frames(places: Any) -> list[Frame]:
        return [Frame(files[at.file_index], at.line, str(at.func)) for at in places if at.file_index in files]

    @functools.cache
    def shared(trace_id: int) -> list[Frame]:
        ids = info.traces_by_id[trace_id].frame_id if trace_id in info.traces_by_id else ()
        return frames(info.frames_by_id[frame_id] for frame_id in ids if frame_id in info.frames_by_id)

    traces = {key: frames(trace.file_line_cols) for key, trace in info.traces.items()}  # as older releases wrote it
    traces.update((key, shared(trace_id)) for key, trace_id in info.name_to_trace_id.items())
    for key, trace in traces.items():
        name, _, function = str(key).partition("@")  # a damaged string arrives as bytes
        graph = module.functions.get(function) if function else module.main
        if graph is not None and name in graph.nodes:
            graph.nodes[name].trace = trace
