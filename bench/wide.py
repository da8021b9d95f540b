"""Time ckq beside its best peers over many models, formats and TP sizes, at random token counts.

The compile phase fills the disk caches with many processes, and may be killed at any time. The time
phase runs one setting at a time. Give both the same seed and draws. In a line of results, the ratio
is the best peer's time over ckq's, times are microseconds, and ~ marks a rough one.
"""

import argparse
import json
import math
import os
import statistics
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from bench import timing
from bench.wide_pool import Pool, Result
from bench.wide_settings import FEW_TOKENS, FORMATS, KINDS, RANKS, Setting, all_settings, mixed
from vllm_ckq.cache import entry_path
from vllm_ckq.synthetic import SURVEYED_MODELS

Sides = Mapping[Setting, tuple[str, ...]]
Records = dict[Setting, Result]

_WORK = "bench.wide_worker:work"
_TIMING_WORKERS = 2  # One is a spare, so that a crash costs no import.
_CONTEXT_BYTES = 10**9
_COMPILE_PATIENCE = 300


def _mark(setting: Setting, side: str) -> Path:
    """Return the file that says a side is compiled. If it crashed, the file says how."""
    return entry_path("wide", f"{setting} {setting.tokens} {side}")


def _crash(setting: Setting, side: str) -> str:
    mark = _mark(setting, side)
    return mark.read_text() if mark.exists() else ""


def _problems(setting: Setting, result: Result) -> list[str]:
    lost = [result["lost"]] if "lost" in result else []
    problems = [f"FAILED {setting}: {why[:300]}" for why in (*result.get("failures", ()), *lost)]
    for problem in problems:
        print(problem, flush=True)
    return problems


def _compile(pool: Pool, sides: Sides, options: argparse.Namespace, start: float) -> list[str]:
    """Run each side of each setting once, and return what went wrong with ckq."""
    from bench.wide_worker import Job

    settings = [setting for setting in sides if not setting.obstacle]
    jobs = [Job(setting, (side,), timed=False) for setting in settings for side in sides[setting]]
    jobs = [job for job in jobs if options.again or not _mark(job.setting, *job.sides).exists()]
    room, problems = options.gigabytes * 1e9 - options.jobs * _CONTEXT_BYTES, []
    results = pool.run(
        jobs,
        lambda running: sum(job.setting.peak_bytes for job in running) <= room,
        start + options.compile_seconds,
        _COMPILE_PATIENCE,
    )
    for count, (job, result) in enumerate(results, 1):
        (side,), setting, lost = job.sides, job.setting, result.get("lost", "")
        progress = f"{time.monotonic() - start:4.0f} s, {count} of {len(jobs)}"
        print(f"{progress}: {setting}, {side}: {lost[:300] or result.get('seconds')}", flush=True)
        problems += _problems(setting, result) if side == "ckq" else []
        if not lost or result.get("crashed"):
            _mark(setting, side).parent.mkdir(parents=True, exist_ok=True)
            _mark(setting, side).write_text("" if side == "ckq" else lost)
    return problems


def _is_fair(record: Result) -> bool:
    return not any("is wrong" in why for why in record["skipped"].values())


def _summary(records: Records) -> dict[str, Any]:
    """Return each format's worst case, and its geometric means of best peer / ckq.

    The means leave out settings in which a peer was wrong, since only slow ones may be left.
    """
    summary = {}
    for name in FORMATS:
        cases = [
            (case["best_peer_over_ckq"], case["tokens"], str(setting), _is_fair(record))
            for setting, record in records.items()
            for case in record.get("cases", ())
            if setting.format_name == name and case["best_peer_over_ckq"]
        ]
        if not cases:
            continue
        ratio, tokens, where, _ = min(cases)
        summary[name] = {"worst": f"{ratio:.2f}x, {where}, {tokens} tokens"}
        for span, few in (f"up to {FEW_TOKENS} tokens", True), ("above", False):
            if ratios := [
                ratio for ratio, m, _, fair in cases if fair and (m <= FEW_TOKENS) == few
            ]:
                mean = statistics.geometric_mean(ratios)
                summary[name][span] = f"{mean:.3f}x over {len(ratios)} cases"
    return summary


def _save(records: Records, options: argparse.Namespace) -> None:
    settings = [setting.described() | record for setting, record in records.items()]
    drawn = {"seed": options.seed, "draws": options.draws}
    results = {**drawn, "summary": _summary(records), "settings": settings}
    timing.save(options.out, results, ("torch", "triton", "vllm"))


def _finished(options: argparse.Namespace) -> Records:
    """Return the settings that an earlier run has timed, whatever the filters are now."""
    earlier = json.loads(options.out.read_bytes())
    same = {"seed": options.seed, "draws": options.draws, "device": timing.device_name()}
    if others := {name: earlier[name] for name in same if earlier[name] != same[name]}:
        raise SystemExit(f"cannot resume {options.out}, which has {others}")
    settings = {
        (one.format_name, one.model_name, one.ranks, one.kind): one
        for one in all_settings(options.seed, options.draws)
    }
    return {
        settings[record["format"], record["model"], record["ranks"], record["kind"]]: record
        for record in earlier["settings"]
        if record["status"] in ("timed", "no peer")
    }


def _time(pool: Pool, sides: Sides, records: Records, options: argparse.Namespace) -> list[str]:
    """Add the settings to the records, write and print those, and return what went wrong."""
    from bench.wide_worker import Job

    jobs, problems, start = [], [], time.monotonic()
    for setting, names in sides.items():
        if setting.obstacle:
            records[setting] = {"status": "no synthetic format", "reason": setting.obstacle}
        elif options.only_compiled and not all(_mark(setting, side).exists() for side in names):
            records[setting] = {"status": "not compiled"}
        else:
            records[setting] = {"status": "out of time"}
            sound = tuple(side for side in names if not _crash(setting, side))
            jobs.append(Job(setting, sound, timed=True))
    _save(records, options)
    for job, result in pool.run(jobs, lambda _: False, start + options.seconds, options.patience):
        setting, failures = job.setting, _problems(job.setting, result)
        crashed = {side: _crash(setting, side) for side in sides[setting] if side not in job.sides}
        unopposed = len(sides[setting]) > 1 and all(
            case["microseconds"].keys() <= {"ckq"} for case in result.get("cases", ())
        )
        status = "failed" if failures else "no peer" if unopposed else "timed"
        skipped = crashed | result.get("skipped", {})
        records[setting] = {"status": status, **result, "skipped": skipped}
        problems += failures
        _save(records, options)
    statuses = [record["status"] for record in records.values()]
    counts = ", ".join(f"{statuses.count(status)} {status}" for status in dict.fromkeys(statuses))
    print(f"\nSettings after {time.monotonic() - start:.0f} s: {counts}")
    for name, figures in _summary(records).items():
        print(f"{name}:", "; ".join(f"{what} {figure}" for what, figure in figures.items()))
    return problems


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=0)
    add("--draws", type=int, default=1, help=f"token counts up to {FEW_TOKENS}, and as many above")
    add("--formats", choices=FORMATS, nargs="+", default=FORMATS)
    add("--models", choices=SURVEYED_MODELS, nargs="+", default=SURVEYED_MODELS)
    add("--ranks", choices=RANKS, type=int, nargs="+", default=RANKS)
    add("--kinds", choices=KINDS, nargs="+", default=KINDS)
    add("--sides", nargs="+", help="default: ckq, and the peers that can be the best")
    add("--phase", choices=["compile", "time"], help="default: both")
    add("--jobs", type=int, default=12, help="processes that compile")
    add("--gigabytes", type=float, default=90, help="GPU memory for all of them")
    add("--again", action="store_true", help="also compile what is marked as compiled")
    add("--compile-seconds", type=float, default=math.inf, help="budget of the compile phase")
    add("--seconds", type=float, default=math.inf, help="budget of the time phase")
    add("--patience", type=float, default=90, help="seconds after which a timing counts as hung")
    add("--only-compiled", action="store_true", help="time only what the compile phase finished")
    add("--resume", action="store_true", help="keep what --out has, and time the rest")
    add("--out", type=Path, default=Path(__file__).parent / "results" / "wide.json")
    options = parser.parse_args(arguments)
    if min(options.draws, options.jobs) < 1:
        parser.error("--draws and --jobs must be positive")
    return options


def _chosen(options: argparse.Namespace) -> Sides:
    """Return the settings that pass the filters, each with its sides."""
    from bench.wide_worker import sides_of

    settings = all_settings(options.seed, options.draws)
    known = {side for setting in settings for side in sides_of(setting)}
    if not (wanted := set(options.sides or known)) <= known:
        raise SystemExit(f"--sides must be among {sorted(known)}")
    sides = {
        setting: tuple(side for side in sides_of(setting) if side in wanted)
        for setting in settings
        if setting.format_name in options.formats
        and setting.model_name in options.models
        and setting.ranks in options.ranks
        and setting.kind in options.kinds
    }
    return {setting: sides[setting] for setting in mixed(list(sides)) if sides[setting]}


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the phases. This process imports vLLM only once its workers are doing the same."""
    options, start, problems = _parse(arguments), time.monotonic(), []
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    records = _finished(options) if options.resume else {}
    pool = Pool(_WORK, _TIMING_WORKERS if options.phase == "time" else options.jobs)
    try:
        sides = {one: names for one, names in _chosen(options).items() if one not in records}
        if options.phase != "time":
            problems += _compile(pool, sides, options, start)
        if options.phase != "compile":
            pool.resize(_TIMING_WORKERS)
            problems += _time(pool, sides, records, options)
    finally:
        pool.resize(0)
    if problems:
        raise SystemExit("\n".join(problems))


if __name__ == "__main__":
    main()
