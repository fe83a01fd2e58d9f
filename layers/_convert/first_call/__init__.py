"""The check of a converted model's first training pass, for faults that only its code can show."""

from .check import FirstCallCheck
