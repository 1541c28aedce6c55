"""What every program imports."""
# ruff: noqa: F401

import abc
import collections
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import io
import itertools
import json
import math
import operator
import pickle
import random
import threading
import types
import typing
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import staticgraph as sg
import staticgraph.functions as F
import staticgraph.links as L


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Subarray(np.ndarray):
    pass


class ProgramWarning(Warning):
    pass


def grid(start, dtype=np.float32):
    """Return a 2x2 array of quarters. Their sums are exact, so no branch hangs on rounding."""
    return np.array([[0, 0.25], [0.75, 0.5]], dtype) + start


def identity(value):
    return value


def constant(value):
    return lambda *_: value


def having(target, **attributes):
    for name, value in attributes.items():
        setattr(target, name, value)
    return target


def answering(name, value):
    """Return a `__getattr__` or `__getattribute__` that gives `value` for `name`."""
    return lambda self, asked: value if asked == name else object.__getattribute__(self, asked)


def halve(model):
    """Give a copy weights that tell it from its original."""
    model.layer.W.array = model.layer.W.array * 0.5
