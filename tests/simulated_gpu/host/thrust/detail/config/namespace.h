// CuPy's complex numbers ask Thrust for these, and the real header needs a CUDA compiler.
#pragma once
#define THRUST_NAMESPACE_BEGIN namespace thrust {
#define THRUST_NAMESPACE_END }
#define THRUST_NS_QUALIFIER ::thrust
