"""A module for each lesson: its pictures, then its widget, then the checkers of its exercises."""
