"""A file of the user's, through which one block hands a value to another."""

last = 1


def keep(value):
    global last
    last = value


def kept():
    return last
