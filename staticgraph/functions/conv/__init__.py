"""Functions of images: convolution, pooling and resampling."""
