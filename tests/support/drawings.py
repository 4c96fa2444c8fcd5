"""Drawings that a real vision model can name."""

import math

from PIL import Image, ImageDraw

SIZE = (512, 512)


def cat():
    """The face of a ginger tabby."""
    image = Image.new("RGB", SIZE, "white")
    draw = ImageDraw.Draw(image)
    fur = {"fill": "darkorange", "outline": "black", "width": 5}

    def at(side, *points):
        return [(256 + side * x, y) for x, y in points]

    for side in (-1, 1):
        draw.polygon(at(side, (165, 240), (160, 50), (35, 150)), **fur)
        draw.polygon(at(side, (145, 200), (142, 95), (70, 155)), "pink")
    draw.ellipse((76, 130, 436, 440), **fur)
    for side in (-1, 1):
        x = 256 + side * 75
        draw.ellipse((x - 36, 228, x + 36, 288), "yellowgreen", "black", 4)
        draw.ellipse((x - 8, 232, x + 8, 284), "black")
        draw.line(at(side, (0, 330), (0, 355), (20, 372), (45, 360)), "black", 5)
        draw.line(at(side, (30, 140), (22, 200)), "saddlebrown", 12)
        for tilt in (-1, 0, 1):
            draw.line(at(side, (60, 340 + 12 * tilt), (235, 340 + 45 * tilt)), "black", 4)
    draw.polygon([(234, 308), (278, 308), (256, 335)], "hotpink", "black")
    return image


def flower(openness=1.0):
    """A red flower on its stem. `openness`, from 0 to 1, scales the petals."""
    image = Image.new("RGB", SIZE, "skyblue")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 460, 512, 512), "forestgreen")
    draw.line((256, 200, 256, 470), "green", 14)
    draw.ellipse((260, 370, 370, 410), "green")
    draw.ellipse((142, 400, 252, 440), "green")
    for petal in range(7):
        angle = 2 * math.pi * petal / 7
        centre = 256 + 90 * openness * math.sin(angle), 190 - 90 * openness * math.cos(angle)
        draw.circle(centre, 50 * openness, "red", "darkred", 3)
    draw.circle((256, 190), 48 * openness, "gold", "darkorange", 3)
    return image
