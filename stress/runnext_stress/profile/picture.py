"""A timeline as a picture: a row for each track, and a colour for each of the largest ops."""

from collections import defaultdict
from pathlib import Path

from runnext.core.lowlevel import printable
from runnext.tracing.timeline import OWN_CODE, Timeline, Track
from runnext_stress.plotting import new_figure

_COLOURS = ("C0", "C1", "C2", "C3", "C4", "C5", "C6", "C8", "C9")
_OTHER = "other"
_GREYS = {_OTHER: "0.45", OWN_CODE: "0.87"}
_MAX_TRACKS = 48
_LONGEST_LABEL = 40


def draw(timeline: Timeline, title: str, path: Path) -> None:
    """Saves a picture of the time from the first task or op to the last."""
    from matplotlib.patches import Patch

    # If there are too many tracks, the empty ones are the first to be left out.
    shown = set(sorted(timeline.tracks, key=lambda track: not track.spans)[:_MAX_TRACKS])
    tracks = [track for track in timeline.tracks if track in shown]
    work = [span for track in tracks for span in track.spans if not span.activity.is_own_code]
    seconds: defaultdict[str, float] = defaultdict(float)
    for span in work:
        seconds[span.activity.name] += span.end - span.start
    colours = dict(zip(sorted(seconds, key=lambda x: -seconds[x]), _COLOURS, strict=False))
    colours |= _GREYS
    first = min((span.start for span in work), default=0.0)
    last = max((span.end for span in work), default=timeline.seconds)

    figure = new_figure(1.9 + 0.4 * len(tracks))
    axes, drawn = figure.subplots(), set()
    for row, track in enumerate(tracks):
        for name, bars in _bars(track, colours, first).items():
            axes.broken_barh(bars, (row - 0.4, 0.8), facecolor=colours[name], linewidth=0)
            drawn.add(name)
    axes.set_yticks(range(len(tracks)), [_label(track.name) for track in tracks])
    axes.set_title(_label(title), loc="left")
    axes.set(xlim=(0, (last - first) * 1e3 or 1), ylim=(len(tracks) - 0.5, -0.5), xlabel="ms")
    axes.spines[["top", "right", "left"]].set_visible(False)
    names = [name for name in colours if name in drawn]
    patches = [Patch(color=colours[name]) for name in names]
    figure.legend(patches, map(_label, names), loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path)


def _bars(
    track: Track, colours: dict[str, str], origin: float
) -> dict[str, list[tuple[float, float]]]:
    bars = defaultdict(list)
    for span in track.spans:
        name = span.activity.name if span.activity.name in colours else _OTHER
        bars[name].append(((span.start - origin) * 1e3, (span.end - span.start) * 1e3))
    return bars


def _label(text: str) -> str:
    """Matplotlib reads mathematics between dollar signs."""
    short = text if len(text) <= _LONGEST_LABEL else text[: _LONGEST_LABEL - 3] + "..."
    return printable(short).replace("$", r"\$")
