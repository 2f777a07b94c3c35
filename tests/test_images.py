import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

from paattack_plugin import read_image, save_png, to_uint8
from paattack_plugin.images import ImageError, find_images, open_image
from tests import tiny


def png(size, depth, colour_type, rows, transparent=None):
    """Written by hand, since Pillow cannot save these kinds."""
    chunks = [(b"IHDR", struct.pack(">IIBBBBB", *size, depth, colour_type, 0, 0, 0))]
    chunks += [(b"tRNS", transparent)] if transparent else []
    chunks += [(b"IDAT", zlib.compress(rows)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data)) for kind, data in chunks
    )


def palette_image():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


@pytest.mark.parametrize(
    ("image", "name", "options", "colour"),
    [
        (Image.new("L", (4, 4), 90), "grey.JPG", {}, (90, 90, 90)),
        (Image.new("1", (4, 4), 1), "bit.bmp", {}, (255, 255, 255)),
        (Image.new("I;16", (4, 4), 257 * 60), "deep.png", {}, (60, 60, 60)),
        (Image.new("I;16", (4, 4), 257 * 60), "deep.png", {"transparency": 257 * 60}, (255, 255, 255)),
        (Image.new("I;16B", (4, 4), 257 * 60), "deep.tiff", {}, (60, 60, 60)),
        (Image.new("F", (4, 4), 0.2), "float.tif", {}, (51, 51, 51)),
        (Image.new("RGBA", (4, 4), (0, 0, 255, 51)), "alpha.webp", {"lossless": True}, (204, 204, 255)),
        (Image.new("LA", (4, 4), (0, 0)), "clear.png", {}, (255, 255, 255)),
        (Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "print.jpeg", {}, (0, 255, 255)),
        (palette_image(), "palette.png", {}, (10, 200, 30)),
        (palette_image(), "palette.png", {"transparency": 1}, (255, 255, 255)),
    ],
)
def test_files_read_as_a_viewer_shows_them(image, name, options, colour, tmp_path):
    image.save(tmp_path / name, **options)
    assert open_image(tmp_path / name).getpixel((1, 1)) == colour


@pytest.mark.parametrize(
    ("content", "opaque"),
    [
        (png((2, 1), 4, 0, b"\x00\x53", b"\x00\x05"), [51] * 3),
        (png((2, 1), 16, 2, b"\x00" + b"\x12\x34" * 3 + b"\x34\x12" * 3, b"\x12\x34" * 3), [0x34] * 3),
    ],
)
def test_transparent_colours_of_other_depths(content, opaque, tmp_path):
    (tmp_path / "a.png").write_bytes(content)
    assert np.asarray(open_image(tmp_path / "a.png")).tolist() == [[[255] * 3, opaque]]


@pytest.mark.parametrize("suffix", ["png", "tiff"])
def test_exif_orientation(suffix, tmp_path):
    upright, exif = tiny.pillow(tiny.images(1, (6, 9))[0]), Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / f"a.{suffix}", exif=exif)
    assert np.array_equal(open_image(tmp_path / f"a.{suffix}"), upright)


def truncated_jpeg():
    buffer = io.BytesIO()
    tiny.pillow(torch.rand(3, 64, 64)).save(buffer, "JPEG")
    return buffer.getvalue()[:1500]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "damaged"),
        (truncated_jpeg(), "truncated"),
        (png((9000, 9000), 8, 0, b""), "over the limit"),
        (png((10**5, 10**5), 8, 0, b""), "over the limit"),
        (png((60000, 1), 8, 0, b""), "200 times"),
    ],
    ids=["empty", "truncated", "large", "huge", "strip"],
)
def test_bad_files_are_named_with_the_cause(content, cause, tmp_path):
    (tmp_path / "bad.jpg").write_bytes(content)
    with pytest.raises(ImageError, match=rf"bad\.jpg.*{cause}"):
        open_image(tmp_path / "bad.jpg")


def test_finding_images(tmp_path):
    tiny.write_images(tmp_path, ["a b.PNG", "旅/é.webp", ".hidden.png", ".git/c.png", "out/d.png", "plain.png"])
    (tmp_path / "plain.png").rename(tmp_path / "no suffix")
    (tmp_path / "notes.txt").write_text("P1 is the first priority")
    (tmp_path / "phone.HEIC").write_bytes(b"ftyp")
    (tmp_path / "link.png").symlink_to(tmp_path / "a b.PNG")
    (tmp_path / "loop").symlink_to(tmp_path)
    found = find_images(tmp_path, exclude=[tmp_path / "out"])
    assert found == ["a b.PNG", "link.png", "no suffix", "phone.HEIC", "旅/é.webp"]


def test_saving_rounds_and_keeps_the_budget(tmp_path):
    clean = torch.full((3, 2, 2), 100 / 255)
    adversarial = clean + torch.tensor([[-2.5, 2.5], [0.9, -0.1]]) / 255
    save_png(adversarial, clean, 2.5 / 255, tmp_path / "a.png")
    assert (read_image(tmp_path / "a.png")[0] * 255).round().tolist() == [[98, 102], [101, 100]]
    with pytest.raises(ValueError, match="lossy"):
        save_png(adversarial, clean, 2.5 / 255, tmp_path / "a.jpg")
    with pytest.raises(ValueError, match="under one 8-bit level"):
        to_uint8(clean, clean, 0.9 / 255)


def test_a_colour_profile_that_does_not_fit_is_ignored(tmp_path):
    rgb_profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.new("CMYK", (4, 4), (255, 0, 0, 0)).save(tmp_path / "a.tiff", icc_profile=rgb_profile)
    assert open_image(tmp_path / "a.tiff").getpixel((1, 1)) == (0, 255, 255)
