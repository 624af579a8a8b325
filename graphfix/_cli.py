"""The graphfix command. TensorFlow is imported only once a command needs it and its paths have been checked."""

import argparse
import importlib
import json
import os
import signal
import sys
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from absl import app, logging
from absl.flags import argparse_flags

import graphfix
from graphfix import _run
from graphfix._engine.options import TARGETS
from graphfix._errors import GraphfixError
from graphfix._files.destination import check_destination, staged
from graphfix._files.log import read_log, to_report
from graphfix._files.source import Source, locate, real_path
from graphfix._log.remarks import OUTCOMES, printable
from graphfix._log.report import Report
from graphfix._sparse_options import SPARSE_MODES

CLEAN, FOUND, ERROR = 0, 1, 2


def main(argv: Sequence[str] | None = None) -> None:
    argv = ["graphfix", *(sys.argv[1:] if argv is None else argv)]
    if argv[1:2] == ["run"]:  # the program gets absl, the signals and the exit status as Python would leave them
        return _run_program(parse(argv, argparse.ArgumentParser))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that half-written files are removed
    app.run(run, argv, flags_parser=parse)


def parse(argv: Sequence[str], kind: Any = argparse_flags.ArgumentParser) -> argparse.Namespace:
    parser = kind(prog="graphfix", description="Repairs TensorFlow graphs. Every command exits with 2 on an error.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: Any, summary: str) -> argparse.ArgumentParser:
        no_flags = {} if kind is argparse.ArgumentParser else {"inherited_absl_flags": None}
        added = commands.add_parser(name, help=summary, description=summary, **no_flags)
        added.set_defaults(action=action)
        return added

    _add_run_arguments(command("run", _run_program, "Run a Python program with all of its steps optimized."))
    rewrite = command("rewrite", _rewrite, "Write a repaired copy of a model, and print the log.")
    _add_model_arguments(rewrite)
    rewrite.add_argument("destination", metavar="DESTINATION", help="appears whole or not at all")
    rewrite.add_argument("--overwrite", action="store_true", help="replace a destination that exists")
    check = command("check", _rewrite, "Print the log and write no model. Exit with 1 if there is anything in it.")
    _add_model_arguments(check)
    check.set_defaults(destination=None, overwrite=False)
    log = command("log", _log, "Print a report that was saved as JSON.")
    log.add_argument("report", metavar="REPORT.json")
    _add_list(log, "--rule", "show only the remarks of these rules")
    log.add_argument("--outcome", action="append", choices=OUTCOMES, help="show only these; may be repeated")
    form = log.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print JSON instead of text")
    form.add_argument("--html", nargs="?", const="-", metavar="FILE", help="write a page to FILE, or print it")
    command("rules", _rules, "List the rules with their promises.")
    command("doctor", _doctor, "Try graphfix on the installed TensorFlow and Keras. Exit with 1 if anything fails.")
    return parser.parse_args(list(argv[1:]))


def _add_run_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-m", dest="is_module", action="store_true", help="SCRIPT is the name of a module")
    add("--sparse", choices=SPARSE_MODES, default="exact", help="lazy lets idle rows stand, which changes training")
    add("--on-nonfinite", choices=("allow", "skip", "raise"), default="allow", help="for a step with a NaN")
    _add_list(parser, "--disable", "rules to leave out")
    add("--report", metavar="FILE", help="also write the log as JSON")
    add("--html", metavar="FILE", help="also write the log as a page")
    add("program", metavar="SCRIPT [ARGS]", nargs=argparse.REMAINDER, help="all that follows is the program's own")


def _add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a SavedModel, a folder of numbered versions, or a GraphDef file")
    add("--report", metavar="FILE", help="also write the log as JSON")
    add("--sparse", choices=SPARSE_MODES, default="exact", help="lazy lets idle rows stand, which changes training")
    add("--merge-rows", action="store_true", help="sum repeated rows before nonlinear work on them")
    add("--target", choices=TARGETS, default="auto", help="where the model will run")
    _add_list(parser, "--disable", "rules to leave out")
    _add_list(parser, "--outputs", "tensors and nodes that are fetched by name, and must keep it")


def _add_list(parser: argparse.ArgumentParser, flag: str, summary: str) -> None:
    def split(text: str) -> list[str]:
        return [name.strip() for name in text.split(",") if name.strip()]

    parser.add_argument(flag, action="extend", type=split, default=[], metavar="NAME,...", help=summary)


def run(arguments: argparse.Namespace) -> int:
    """The exit status. Nothing may escape, as Python's own status for a crash would read as "found something"."""
    try:
        return arguments.action(arguments)
    except (GraphfixError, OSError) as error:
        cause = str(error)
    except KeyboardInterrupt:
        cause = "Interrupted. Nothing half-written was kept."
    except MemoryError:
        cause = "Out of memory. The graph is held in memory several times over; its variables are not."
    except Exception as error:
        logging.vlog(1, "graphfix crashed", exc_info=True)
        cause = f"{type(error).__name__}: {error}. Please report this as a bug, with the output of graphfix -v=1."
    _print(f"graphfix: error: {' '.join(cause.split())}", sys.stderr)
    return ERROR


def _run_program(arguments: argparse.Namespace) -> None:
    program = arguments.program[arguments.program[:1] == ["--"] :]
    files: dict[str, Path] = {}

    def check(_: argparse.Namespace) -> int:
        if not program:
            raise GraphfixError("Name the script to run, or -m and a module.")
        _run.check(program[0], arguments.is_module)
        source = Path(os.devnull if arguments.is_module else program[0]).resolve()
        for role in (name for name in ("report", "html") if getattr(arguments, name) is not None):
            files[role] = check_destination(getattr(arguments, role), source, folder=False, overwrite=True, role="log")
        return CLEAN

    def finish(report: Report) -> None:
        def write(_: argparse.Namespace) -> int:
            for role, path in files.items():
                _write(path, report.to_html() if role == "html" else report.to_json() + "\n")
            return CLEAN

        _print(_run.on_one_screen(report), sys.stderr)
        run(argparse.Namespace(action=write))

    if status := run(argparse.Namespace(action=check)):
        sys.exit(status)
    options = {name: getattr(arguments, name) for name in ("sparse", "on_nonfinite", "disable")}
    _run.run(program[0], arguments.is_module, program[1:], options, finish)


def _rewrite(arguments: argparse.Namespace) -> int:
    source, destination, report_path = locate(arguments.source), None, None
    if arguments.destination is not None:
        folder, overwrite = bool(source.models), arguments.overwrite
        destination = check_destination(arguments.destination, source.path, folder=folder, overwrite=overwrite)
    if arguments.report is not None:
        report_path = check_destination(arguments.report, source.path, folder=False, overwrite=True, role="report")
        if destination is not None and _collides(report_path, source, destination):
            raise GraphfixError("The report would take the place of the new model's own files. Choose another path.")
    _import_tensorflow()
    names = ("overwrite", "outputs", "sparse", "merge_rows", "target", "disable")
    options = {name: getattr(arguments, name) for name in names}
    report = graphfix.rewrite_saved_model(source.path, destination, **options)
    if report_path is not None:
        _write(report_path, report.to_json() + "\n")
    _print(str(report))
    return FOUND if report.remarks and destination is None else CLEAN


def _collides(report: Path, source: Source, destination: Path) -> bool:
    if report.is_relative_to(destination):
        return not source.models or (source.path / report.relative_to(destination)).exists()
    return destination.is_relative_to(report)


def _log(arguments: argparse.Namespace) -> int:
    path = real_path(arguments.report, "report")
    data = read_log(path)
    for key, wanted in (("rule", arguments.rule), ("outcome", arguments.outcome)):
        data["remarks"] = [remark for remark in data["remarks"] if not wanted or remark[key] in wanted]
    if (arguments.rule or arguments.outcome) and not (data["remarks"] or arguments.json):
        data["summary"] = "no remark matches"
    if arguments.json:
        _print(json.dumps(data, indent=2))
    elif arguments.html is None:
        _print(str(to_report(data)))
    elif arguments.html == "-":
        sys.stdout.buffer.write(to_report(data).to_html().encode())
    else:
        page = check_destination(arguments.html, path, folder=False, overwrite=True, role="page")
        _write(page, to_report(data).to_html())
    return CLEAN


def _rules(arguments: argparse.Namespace) -> int:
    _import_tensorflow()
    from graphfix._pipeline import make_pipeline

    rules = make_pipeline().rules
    for rule in rules:
        group = f" (also disabled by {rule.group})" if rule.group else ""
        summary = textwrap.fill(rule.summary, 100, initial_indent="    ", subsequent_indent="    ")
        _print(f"{rule.name}: {rule.promise.value}{group}\n{summary}")
    for name in sorted({rule.group for rule in rules if rule.group} - {rule.name for rule in rules}):
        _print(f"{name}: a group\n    {', '.join(rule.name for rule in rules if rule.group == name)}")
    return CLEAN


def _doctor(arguments: argparse.Namespace) -> int:
    _import_tensorflow()
    from graphfix._debug import doctor

    if logging.get_verbosity() == logging.INFO:  # absl's default, at which each trial would log its repairs
        logging.set_verbosity(logging.WARNING)
    _print(doctor.versions())
    status = CLEAN
    for check, problems in doctor.examine():
        _print("\n    ".join([f"{'FAILED' if problems else 'ok':7}{check}", *problems]))
        status = FOUND if problems else status
    losses = doctor.slowdowns()
    _print("\n    ".join([f"{'SLOWER' if losses else 'ok':7}native CPU kernels", *losses]))
    if status != CLEAN:
        _print(textwrap.fill(doctor.ADVICE, 100))
    return status


def _import_tensorflow() -> None:
    """Its start-up notices come from C++ and obey no setting, so standard error is shut for the moment."""
    if "tensorflow" in sys.modules:
        return
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    saved = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        importlib.import_module("tensorflow")
    except ImportError as error:
        raise GraphfixError(f"TensorFlow cannot be imported ({error}). Install tensorflow or tensorflow-cpu.") from None
    finally:
        os.dup2(saved, 2)
        os.close(saved)


def _write(path: Path, text: str) -> None:
    with staged(path, overwrite=True) as new:
        new.write_text(text, encoding="utf-8")


def _print(text: str, stream: Any = None) -> None:
    stream = stream or sys.stdout
    encoding = stream.encoding or "utf-8"
    text = printable(text).encode(encoding, "backslashreplace").decode(encoding)
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:  # the reader, such as head, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
