"""ImageNet classifiers, with the parameter names of their published Chainer weights."""
