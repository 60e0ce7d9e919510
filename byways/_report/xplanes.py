"""Builds the planes of an `XSpace`, each a device or a host with lines of timed events."""

from collections.abc import Mapping

from byways.programs.protocol.messages import Message, described_type

PS_PER_NS = 1000
_MOST_PS = 2**62

Stats = Mapping[str, int | float | str | bytes]


def new_space() -> Message:
    files = ("tsl/profiler/protobuf/xplane.proto",)
    return described_type(files, "tensorflow.profiler.XSpace")(hostnames=["byways"])


class Plane:
    """Adds lines and events to one plane, and numbers their names."""

    def __init__(self, space: Message, name: str, origin_ns: int) -> None:
        self._plane = space.planes.add(id=len(space.planes), name=name)
        self._origin_ns = origin_ns
        self._lines: dict[tuple[str, int], Message] = {}  # by name and lane
        self._stat_ids: dict[str, int] = {}
        self._named: dict[str, int] = {}
        self._stat_id("group_id")  # a plane that lacks it makes XProf look for steps itself

    def describe(self, stats: Stats) -> None:
        self._add_stats(self._plane, stats)

    def new_metadata(self, name: str, display_name: str, stats: Stats, number: int = 0) -> int:
        number = number or len(self._plane.event_metadata) + 1
        metadata = self._plane.event_metadata[number]
        metadata.id = number
        metadata.name = _encodable(name)
        metadata.display_name = _encodable(display_name)
        self._add_stats(metadata, stats)
        return number

    def named(self, name: str) -> int:
        if name not in self._named:
            self._named[name] = self.new_metadata(name, "", {})
        return self._named[name]

    def add(
        self, line: str, metadata: int, start_ps: int, end_ps: int, stats: Stats, lane: int = 0
    ) -> None:
        if (line, lane) not in self._lines:
            number = len(self._lines) + 1
            self._lines[line, lane] = self._plane.lines.add(id=number, display_id=number, name=line)
        events = self._lines[line, lane].events
        event = events.add(metadata_id=metadata, offset_ps=start_ps, duration_ps=end_ps - start_ps)
        self._add_stats(event, stats)

    def add_named(self, line: str, name: str, start_ns: int, end_ns: int, stats: Stats) -> None:
        self.add(line, self.named(name), self.ps(start_ns), self.ps(end_ns), stats)

    def ps(self, time_ns: int) -> int:
        """What began before the profile is cut off at its start."""
        return min(max(time_ns - self._origin_ns, 0) * PS_PER_NS, _MOST_PS)

    def _stat_id(self, name: str) -> int:
        if name not in self._stat_ids:
            number = self._stat_ids[name] = len(self._stat_ids) + 1
            self._plane.stat_metadata[number].id = number
            self._plane.stat_metadata[number].name = _encodable(name)
        return self._stat_ids[name]

    def _add_stats(self, owner: Message, stats: Stats) -> None:
        for name, value in stats.items():
            stat = owner.stats.add(metadata_id=self._stat_id(name))
            match value:
                case int():
                    stat.int64_value = min(value, 2**63 - 1)
                case float():
                    stat.double_value = value
                case bytes():
                    stat.bytes_value = value
                case str():
                    stat.str_value = _encodable(value)


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
