"""Scanned invoices, made on the spot."""

import io
import random
from functools import cache

from PIL import Image, ImageChops, ImageDraw, ImageFont


def _page(number, width):
    page = Image.new("RGB", (width, width * 297 // 210), "#fbf9f3")
    draw, unit = ImageDraw.Draw(page), width / 60
    large, small = (ImageFont.load_default(size * unit) for size in (3, 1.4))
    draw.text((5 * unit, 5 * unit), f"Invoice 2041, page {number}", fill="#222", font=large)
    for row in range(20):
        top = (14 + 3 * row) * unit
        draw.text((5 * unit, top), f"{row + 1}. Steel bracket, size {number}{row:02}", fill="#222", font=small)
        draw.text((55 * unit, top), f"{(row + 1) * 12.5:,.2f}", fill="#222", font=small, anchor="ra")
        draw.line((5 * unit, top + 2.2 * unit, 55 * unit, top + 2.2 * unit), fill="#bbb")
    return page


@cache
def scanned_pdf(pages=2):
    first, *rest = (_page(number + 1, 900) for number in range(pages))
    first.save(file := io.BytesIO(), "PDF", save_all=True, append_images=rest, resolution=110)
    return file.getvalue()


@cache
def scanned_image(width=1380):
    """A PNG with a scanner's grain, uncompressed: 8 MB at this width."""
    page = _page(1, width)
    grain = Image.frombytes("L", page.size, random.Random(1).randbytes(page.width * page.height))
    grainy = ImageChops.subtract(page, grain.point(lambda shade: shade // 20).convert("RGB"))
    grainy.save(file := io.BytesIO(), "PNG", compress_level=0)
    return file.getvalue()
