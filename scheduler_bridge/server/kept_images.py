"""The image files that a scheduler keeps, so that each crosses the bridge once."""

from collections import OrderedDict
from collections.abc import Iterable

from msgspec.structs import replace

from scheduler_bridge.protocol import Submit

MAX_BYTES = 2**30
ITEM_BYTES = 300  # Python's overhead for each


class KeptImages:
    """Recent files from all gateways, within `MAX_BYTES`. No owner finds another's."""

    def __init__(self) -> None:
        self._files: OrderedDict[tuple[str, bytes], bytes] = OrderedDict()  # least recently used first
        self._bytes = 0

    def with_files(self, request: Submit) -> Submit | list[bytes]:
        """The request with every image's file, or else the digests of those neither sent nor kept."""
        files, owner = self._files, request.owner
        for image in request.images:
            if (owner, image.digest) in files:
                files.move_to_end((owner, image.digest))
            elif image.file:
                files[owner, image.digest] = image.file
                self._bytes += len(image.file) + ITEM_BYTES
        missing = [image.digest for image in request.images if (owner, image.digest) not in files]
        if not missing:
            images = tuple([replace(image, file=files[owner, image.digest]) for image in request.images])
            request = replace(request, images=images)
        while self._bytes > MAX_BYTES:
            self._bytes -= len(files.popitem(last=False)[1]) + ITEM_BYTES
        return missing or request


def why_too_many_files(requests: Iterable[Submit]) -> str | None:
    """A request holds its files until it ends, even those that are no longer kept."""
    held = {(each.owner, image.digest): len(image.file) for each in requests for image in each.images}
    if sum(held.values()) <= MAX_BYTES:
        return None
    return f"the scheduler's requests hold {MAX_BYTES} bytes of images; try again shortly"
