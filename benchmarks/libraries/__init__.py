"""Libraries that were written for Chainer, run unmodified."""
