// What a kernel sees of the grid that runs it.
#pragma once

struct Triple { unsigned x, y, z; };

extern "C" {
extern Triple threadIdx, blockIdx, blockDim, gridDim;
extern unsigned long long shuffle_board[];
void __syncthreads();
void __syncwarp(unsigned mask = 0);
}
