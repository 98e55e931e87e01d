"""NVIDIA's own parser and builder. TensorRT for RTX runs them without a GPU."""

import importlib


def build(path, inputs):
    """The engine for inputs of these shapes. What TensorRT refuses raises a ValueError."""
    importlib.import_module("tensorrt_rtx_libs")  # loads the libraries for the bindings
    import tensorrt_rtx_bindings as trt

    errors = []

    class Logger(trt.ILogger):
        def log(self, severity, message):
            if int(severity) <= int(trt.ILogger.ERROR):
                errors.append(message)

    logger = Logger()
    builder = trt.Builder(logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse_from_file(str(path)):
        raise ValueError(f"TensorRT cannot parse it: {parser.get_error(0)}")
    config, profile = builder.create_builder_config(), builder.create_optimization_profile()
    for place, x in enumerate(inputs):
        profile.set_shape(network.get_input(place).name, *[tuple(x.shape)] * 3)
    config.add_optimization_profile(profile)
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise ValueError(f"TensorRT cannot build it: {errors[-2:]}")
    return bytes(engine)
