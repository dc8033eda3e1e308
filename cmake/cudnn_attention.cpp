#include "megatrain/cuda/cudnn_attention.cpp"  // This file's first path, which the installed package compiles.
