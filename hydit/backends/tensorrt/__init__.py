"""`--infer-mode trt`: stages exported to ONNX, built by Polygraphy, and run as engines."""
