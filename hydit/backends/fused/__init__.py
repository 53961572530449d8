"""`--infer-mode fa`: Triton kernels around cuBLAS and cuDNN."""
