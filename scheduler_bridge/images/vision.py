"""Whether a checkpoint reads images, and how many tokens one takes. The engines must count the same."""

import math
from typing import Annotated, TypeAlias

import msgspec
from msgspec.structs import replace

from scheduler_bridge.errors import StartupError
from scheduler_bridge.model_files import ModelFiles
from scheduler_bridge.protocol import MAX_IMAGES, EngineInfo, ImageInput

LOW_DETAIL_SIDE = 512
Size: TypeAlias = tuple[int, int]  # width and height, in pixels
Positive: TypeAlias = Annotated[int, msgspec.Meta(ge=1)]


class Vision(msgspec.Struct, frozen=True):
    """DeepSeek V4.1's image token, and the constants in its `vision_config`."""

    token: str
    token_id: int
    patch_size: Positive = 14
    downsample_ratio: Positive = 3
    min_pixels: int = 544 * 544
    max_image_tokens: Annotated[int, msgspec.Meta(ge=4)] = 1024
    max_wh_ratio: Annotated[float, msgspec.Meta(ge=1)] | None = None

    def tokens(self, size: Size) -> int:
        return self._grid_tokens(self.fitted(size))

    def fitted(self, size: Size) -> Size:
        """The size to which an engine scales and pads a picture: whole patches, within the token limit."""
        width: float
        width, height = size
        patch, cell = self.patch_size, self.patch_size * self.downsample_ratio
        if self.max_wh_ratio:
            width = min(width, height * self.max_wh_ratio)
        if width * height < self.min_pixels:
            scale = (self.min_pixels / (width * height)) ** 0.5
            width, height = int(width * scale), int(height * scale)
        rounded = math.ceil(width / patch) * patch, math.ceil(height / patch) * patch
        if self._grid_tokens(rounded) <= self.max_image_tokens:
            return rounded

        # Solve rows * (columns + 1) = budget, for rows / columns = height / width.
        budget, aspect = self.max_image_tokens - 2, height / width
        columns = math.sqrt(budget / aspect + 0.25) - 0.5
        rows = columns * aspect
        if columns < 1:
            return cell, budget // 2 * cell
        if rows < 1:
            return (budget - 1) * cell, cell
        scale = min(int(columns) * cell / width, int(rows) * cell / height)
        return int(width * scale / patch) * patch, int(height * scale / patch) * patch

    def _grid_tokens(self, size: Size) -> int:
        """One for each cell and for each row's end, between an opening and a closing one."""
        columns, rows = (math.ceil(side / (self.patch_size * self.downsample_ratio)) for side in size)
        return rows * (columns + 1) + 2


def at_low_detail(size: Size) -> Size:
    scale = min(1, LOW_DETAIL_SIDE / max(size))
    width, height = (max(1, int(side * scale + 0.5)) for side in size)
    return width, height


def read_vision(files: ModelFiles) -> Vision | None:
    """None unless the checkpoint is a V4.1 with a vision encoder. Other models lay images out differently."""
    config = files.config
    architecture = next(iter(config.get("architectures") or ()), "")
    is_v41 = config.get("model_type") == "deepseek_v41" or architecture.startswith("DeepseekV41")
    encoder = config.get("vision_config")
    if not (is_v41 and isinstance(encoder, dict) and encoder.get("num_hidden_layers")):
        return None
    # By id, because DeepSeek's own tools spell this token in two ways.
    token_id = config.get("image_token_id")
    token = next((spelling for spelling, id in files.added_tokens.items() if id == token_id), None)
    where = files.folder / "config.json"
    if token is None:
        raise StartupError(f"{where}: image_token_id is {token_id}, which is no added token of the tokenizer")
    try:
        return msgspec.convert(encoder | {"token": token, "token_id": token_id}, Vision)
    except msgspec.ValidationError as error:
        raise StartupError(f"{where}: vision_config: {error}") from error


def offering_images(info: EngineInfo, vision: Vision | None, engine_limit: int | None = None) -> EngineInfo:
    """`engine_limit` is the engine's own on the images of a request, which is 0 if it has no encoder."""
    if vision is None or engine_limit == 0:
        return info
    images = ImageInput(vision.token_id, min(engine_limit or MAX_IMAGES, MAX_IMAGES))
    return replace(info, capabilities=info.capabilities | {"images"}, images=images)
