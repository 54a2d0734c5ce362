"""What a sweep needs of its hardware, and what the user should know of that."""

from collections.abc import Mapping
from typing import Any

from search_spaces.space import Point
from sweeps.folder.manifest import SweepManifest
from sweeps.resources.placement import Machine, Needs
from sweeps.wording import memory
from trainables.estimates.footprint import host_footprint_mb, room_for
from trainables.models.families import overflows_fp16
from trainables.settings import Precision


def needs_of(manifest: SweepManifest, points: list[Point]) -> Needs:
    """Predict the most device memory and host memory that a trial with any of these settings needs."""
    if not points or not manifest.sweep.kind.is_prepared:
        return Needs()
    largest = room_for(max(manifest.footprint(point).total for point in points), manifest.placement.device)
    host = max(host_footprint_mb(manifest.workload(point)) for point in points)
    return Needs(min(largest, manifest.memory_limit_mb or largest), host)


def hardware_notes(manifest: SweepManifest, points: list[Point], machine: Machine | None) -> list[str]:
    resources, placement, notes = manifest.sweep.resources, manifest.placement, []
    if resources.parallel == "fsdp" and manifest.sweep.kind.is_prepared:
        copied = {point["method"] for point in points if not manifest.workload(point).is_sharded}
        why = "one worker" if placement.workers == 1 else "its quantization, optimizer or start"
        notes += [
            f"FSDP is not used for some trials of method {name}, because of {why}." for name in sorted(copied)
        ]
    host_mb = (needs_of(manifest, points).host_mb or 0) * placement.at_once * placement.workers
    if machine and placement.device == "cuda" and host_mb > machine.free_memory_mb:
        notes.append(
            f"The workers need {memory(host_mb)} on the host, and {memory(machine.free_memory_mb)} is free."
        )
    return notes


def auto_precision(fastest: Precision, configs: Mapping[str, Any]) -> Precision:
    """Return what `precision: auto` means for all arms.

    That is the device's `fastest` type, unless it is fp16 and one of the models overflows in that.
    """
    return "fp32" if fastest == "fp16" and any(map(overflows_fp16, configs.values())) else fastest
