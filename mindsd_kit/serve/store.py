"""The folder in which each video has its record, `video_ID.json`, and when it is finished its file."""

import contextlib
import json
import logging
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from mindsd_kit.errors import ArgumentError, MindsdError
from mindsd_kit.generation.io.encoding import SUFFIXES
from mindsd_kit.generation.io.output_files import check_writable, replacing
from mindsd_kit.serve.messages import Failure
from mindsd_kit.serve.settings import Limits

logger = logging.getLogger("mindsd_kit.notes")

_VERSION = 1
Video = dict[str, Any]  # OpenAI's video object, with the keys of `mindsd generate --json`
STOPPED = Failure("server_stopped", "the server stopped before the video was finished; send the request again")


class VideoStore:
    """A video that an earlier server left unfinished is marked as failed."""

    def __init__(self, folder: Path, limits: Limits) -> None:
        self._folder, self._limits = folder, limits
        self.videos: dict[str, Video] = {}  # oldest first
        self._sizes: dict[str, int] = {}
        for file in folder.glob(f"video_{'[0-9a-f]' * 32}.json"):
            try:
                video = json.loads(file.read_bytes()) | {"id": file.stem}
                if video.pop("version") != _VERSION:
                    raise ValueError("another release wrote it")
                self._sizes[file.stem] = file.stat().st_size + video["bytes"]
                self.videos[file.stem] = video
            except (OSError, ValueError, TypeError, KeyError) as error:
                logger.warning(f"{file} is left out, since it cannot be read: {error}")
        self.videos = dict(sorted(self.videos.items(), key=lambda item: item[1]["created_ns"]))
        for video in self.videos.values():
            if video["status"] not in ("completed", "failed"):
                self.fail(video, STOPPED)
        self.delete_expired()

    @property
    def is_full(self) -> bool:
        return sum(self._sizes.values()) >= self._limits.stored_bytes

    def content_of(self, video: Video) -> Path:
        return self._folder / (video["id"] + Path(video["name"]).suffix.lower())

    def add(self, video: Video) -> None:
        self._write_record(video)
        self.videos[video["id"]] = video

    def complete(self, video: Video, content: bytes, details: dict[str, Any]) -> None:
        """The file comes before the record that promises it."""
        finished = video | details | self._ending("completed") | {"progress": 100, "bytes": len(content)}
        try:
            with replacing(self.content_of(video)) as file:
                file.write(content)
            self._write_record(finished)
        except MindsdError as error:
            logger.warning(str(error))
            self.content_of(video).unlink(missing_ok=True)
            self.fail(video, Failure("not_stored", "the server could not store the video, as on a full disk"))
        else:
            video.update(finished)

    def fail(self, video: Video, failure: Failure) -> None:
        video.update(self._ending("failed"), error=failure._asdict())
        try:
            self._write_record(video)
        except MindsdError as error:  # The next start will find it unfinished, and mark it so too.
            logger.warning(str(error))

    def delete(self, video_id: str) -> None:
        for suffix in (*SUFFIXES, ".json"):
            (self._folder / (video_id + suffix)).unlink(missing_ok=True)
        del self.videos[video_id], self._sizes[video_id]

    def delete_expired(self) -> None:
        for video in list(self.videos.values()):
            if video["expires_at"] is not None and video["expires_at"] <= time.time():
                self.delete(video["id"])

    def _ending(self, status: str) -> Video:
        now = time.time()
        return {"status": status, "completed_at": int(now), "expires_at": int(now + self._limits.stored_hours * 3600)}

    def _write_record(self, video: Video) -> None:
        with replacing(self._folder / f"{video['id']}.json") as file:
            size = file.write(json.dumps({"version": _VERSION, **video}).encode())
        self._sizes[video["id"]] = size + video["bytes"]


def prepare_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # Prompts and videos are not for every local user.
    except OSError as error:
        raise ArgumentError(f"--output {folder} cannot be made: {error.strerror}; name another folder") from None
    check_writable(folder / "video.json", True, "--output")


@contextlib.contextmanager
def folder_held(folder: Path) -> Iterator[None]:
    """Keeps a second server out, which would mark this one's unfinished videos as failed."""
    prepare_folder(folder)
    try:
        held = filelock.FileLock(folder / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise ArgumentError(f"--output {folder} is in use by another server; name another folder") from None
    with held:
        yield
