"""Colours: the Okabe-Ito set, which stays distinct for colour-blind readers."""

BLUE = "#0072b2"
ORANGE = "#e69f00"
GREEN = "#009e73"
RED = "#d55e00"
PURPLE = "#cc79a7"
SKY = "#56b4e9"
GREY = "#8a8f98"
INK = "#2b2f36"
GRID = "#e6e8eb"

FORWARD = BLUE
BACKWARD = ORANGE
CYCLE = (BLUE, ORANGE, GREEN, RED, PURPLE, SKY, GREY)
