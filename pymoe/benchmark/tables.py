"""A benchmark's rows as Markdown or CSV."""

import csv
import io
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from pymoe.files.text import as_cell

Row = Mapping[str, Any]
DERIVED = "\\* Derived: the time for depth and prompt together, less that for the depth alone."


def markdown(header: Sequence[str], body: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """Columns after the first `text_columns` are aligned right. Those with nothing in them are left out."""
    columns, rules = [], []
    for index, cells in enumerate(zip(header, *body, strict=True)):
        if any(cells[1:]):
            escaped = [" ".join(cell.replace("|", "\\|").split()) for cell in cells]
            width, is_text = max(3, *map(len, escaped)), index < text_columns
            columns.append([cell.ljust(width) if is_text else cell.rjust(width) for cell in escaped])
            rules.append("-" * (width - 1) + ("-" if is_text else ":"))
    head, *lines = zip(*columns, strict=True)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, rules, *lines))


def figure(value: float | None, style: str, unit: float = 1) -> str:
    return "" if value is None else format(value / unit, style) if math.isfinite(value) else "unclear"


def speed_table(rows: Sequence[Row]) -> str:
    models = {row["model_filename"] for row in rows}
    header = [
        "model",
        "engine",
        "test",
        "threads",
        "median t/s",
        "mean t/s",
        "ratio",
        "MB/token",
        "bandwidth",
        "drafts kept",
    ]
    body = [
        [
            f"{os.path.basename(row['model_filename'])}, {row['model_size'] / 1e9:.2f} GB" if len(models) > 1 else "",
            row["engine"],
            row["test"] + " \\*" * row["derived"],
            str(row["n_threads"]),
            figure(row["median_ts"], ".2f"),
            f"{figure(row['avg_ts'], '.2f')} ± {row['stddev_ts']:.2f}",
            figure(row["ratio"], ".2f"),
            figure(row["bytes_per_token"] and row["bytes_per_token"] + row["cache_bytes"], ",.1f", 1e6),
            f"{row['bandwidth_share']:.0%} of {row['read_bandwidth'] / 1e9:.1f} GB/s" if row["read_bandwidth"] else "",
            f"{row['accepted_tokens']} of {row['drafted_tokens']}" if row.get("drafted_tokens") else "",
            _settings(row),
        ]
        for row in rows
    ]
    return markdown([*header, "settings"], body, 3) + f"\n\n{DERIVED}" * any(row["derived"] for row in rows)


def _settings(row: Row) -> str:
    """As flags, without those that are off. A peer's row also says which of its own settings was the fastest."""
    flags = {"-lec": "expert_layers", "-ctk": "type_k", "-ctv": "type_v"}
    for field in "expert_floor", "expert_rescale", "memory_budget", "prefer_resident", "repack", "override_kv", "draft":
        flags[f"--{field.replace('_', '-')}"] = field
    words = [flag if row[field] is True else f"{flag} {row[field]}" for flag, field in flags.items() if row.get(field)]
    is_plain = (row["routing"] or "").endswith("plain top-k")
    return " ".join(filter(None, [*words, "--no-expert-rescale" * is_plain, row["best_setting"]]))


def profile_table(row: Row) -> str:
    profile = row["profile"]
    body = [
        [
            entry["operation"],
            figure(entry["seconds"], ".2f", 1e-3),
            figure(entry["share"], ".1%"),
            figure(entry["serial_share"], ".1%"),
            figure(entry["bytes_per_second"], ".1f", 1e9),
            figure(entry["multiply_adds_per_second"], ".1f", 1e9),
        ]
        for entry in profile["operations"]
    ]
    title = (
        f"{row['test']}, -t {row['n_threads']}: {profile['seconds'] * 1e3:,.1f} ms, serial share "
        f"{profile['serial_share']:.1%}, {profile['barriers_per_layer']:.1f} barriers per layer"
    )
    return f"{title}\n\n{markdown(['operation', 'ms', 'share', 'serial', 'GB/s', 'GMAC/s'], body)}"


def csv_table(rows: Sequence[Row]) -> str:
    """The fields that hold one value."""
    fields = list({name: None for row in rows for name, value in row.items() if not isinstance(value, list | dict)})
    text = io.StringIO()
    writer = csv.DictWriter(text, fields, extrasaction="ignore", lineterminator="\n")
    writer.writeheader()
    writer.writerows({name: as_cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue().removesuffix("\n")
