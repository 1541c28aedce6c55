"""Chainer's modules, and where staticgraph keeps what they held. Paths are below the package."""

PACKAGES = {"chainer": "", "chainermn": "distributed", "chainerx": "x", "onnx_chainer": "onnx"}

# Each package's submodules. One that staticgraph lacks offers the names of the package around it.
_SUBMODULES = {
    "": """_backend backend backends computational_graph configuration cuda dataset datasets
        device_resident distribution distributions exporters function function_hook function_hooks
        function_node functions gradient_check graph_optimizations initializer initializers
        iterators link link_hook link_hooks links optimizer optimizer_hooks optimizers reporter
        sequential serializer serializers testing training utils variable""",
    "backends": "_cpu cuda intel64",
    "dataset": "convert dataset_mixin download iterator tabular",
    "dataset.tabular": "delegate_dataset tabular_dataset",
    "datasets": """cifar concatenated_dataset dict_dataset fashion_mnist image_dataset
        kuzushiji_mnist mnist pickle_dataset ptb sub_dataset svhn text_dataset transform_dataset
        tuple_dataset""",
    "distributed": """communicators datasets extensions functions global_except_hook iterators
        links optimizers""",
    "distributed.communicators": "communicator_base naive_communicator",
    "distributed.extensions": "checkpoint",
    "distributed.iterators": "multi_node_iterator",
    "distributions": """bernoulli beta categorical cauchy chisquare dirichlet exponential gamma
        geometric gumbel independent laplace log_normal multivariate_normal normal
        one_hot_categorical pareto poisson uniform""",
    "function_hooks": "debug_print timer",
    "functions": """activation array connection evaluation loss math noise normalization pooling
        rnn util""",
    "functions.activation": """clipped_relu crelu elu hard_sigmoid leaky_relu log_softmax lstm
        maxout prelu relu rrelu selu sigmoid slstm softmax softplus swish tanh tree_lstm""",
    "functions.array": """as_strided broadcast cast concat copy depth2space diagonal dstack
        expand_dims flatten flip fliplr flipud get_item hstack im2col moveaxis pad pad_sequence
        permutate repeat reshape resize_images rollaxis scatter_add select_item separate space2depth
        spatial_transformer_grid spatial_transformer_sampler split_axis squeeze stack swapaxes tile
        transpose transpose_sequence vstack where""",
    "functions.connection": """bilinear convolution_2d convolution_nd deconvolution_2d
        deconvolution_nd deformable_convolution_2d_sampler depthwise_convolution_2d
        dilated_convolution_2d embed_id linear local_convolution_2d n_step_gru n_step_lstm
        n_step_rnn shift""",
    "functions.evaluation": "accuracy binary_accuracy classification_summary r2_score",
    "functions.loss": """absolute_error black_out contrastive crf1d cross_covariance ctc decov
        discriminative_loss hinge huber_loss mean_absolute_error mean_squared_error
        negative_sampling sigmoid_cross_entropy softmax_cross_entropy squared_error triplet vae""",
    "functions.math": """arctanh average basic_math batch_l2_norm_squared bias ceil cholesky clip
        cumprod cumsum det digamma einsum erf erfc erfcinv erfcx erfinv exponential exponential_m1
        fft fix floor fmod hyperbolic identity inv lgamma linear_interpolate log_ndtr logarithm_1p
        logsumexp matmul maximum minimum minmax ndtr ndtri polygamma prod scale sign sparse_matmul
        sqrt square sum tensordot trigonometric zeta""",
    "functions.noise": "dropout gaussian gumbel_softmax simplified_dropconnect zoneout",
    "functions.normalization": """batch_normalization batch_renormalization
        decorrelated_batch_normalization group_normalization l2_normalization layer_normalization
        local_response_normalization""",
    "functions.pooling": """average_pooling_2d average_pooling_nd max_pooling_2d max_pooling_nd
        roi_average_align_2d roi_average_pooling_2d roi_max_align_2d roi_max_pooling_2d
        roi_pooling_2d spatial_pyramid_pooling_2d unpooling_2d unpooling_nd upsampling_2d""",
    "functions.rnn": "lstm n_step_gru n_step_lstm n_step_rnn slstm tree_lstm",
    "functions.util": "forget",
    "graph_optimizations": "static_graph static_graph_utilities",
    "initializers": "constant normal orthogonal sampling uniform",
    "iterators": "multiprocess_iterator multithread_iterator order_samplers serial_iterator",
    "link_hooks": "spectral_normalization timer weight_standardization",
    "links": "activation caffe connection loss model normalization rnn",
    "links.activation": "maxout prelu simplified_dropconnect swish",
    "links.caffe": "caffe_function",
    "links.connection": """bias bilinear convolution_2d convolution_nd deconvolution_2d
        deconvolution_nd deformable_convolution_2d depthwise_convolution_2d dilated_convolution_2d
        embed_id gru highway inception inceptionbn linear local_convolution_2d lstm
        mlp_convolution_2d n_step_gru n_step_lstm n_step_rnn scale""",
    "links.loss": "black_out crf1d hierarchical_softmax negative_sampling",
    "links.model": "classifier vision",
    "links.normalization": """batch_normalization batch_renormalization
        decorrelated_batch_normalization group_normalization layer_normalization""",
    "links.rnn": "gru lstm mgu n_step_gru n_step_lstm n_step_rnn peephole tree_lstm zoneoutlstm",
    "onnx": "replace_func",
    "optimizer_hooks": """gradient_clipping gradient_hard_clipping gradient_lars gradient_noise
        lasso weight_decay""",
    "optimizers": """ada_delta ada_grad adam corrected_momentum_sgd momentum_sgd msvag nesterov_ag
        rmsprop rmsprop_graves sgd smorms3""",
    "serializers": "hdf5 npz",
    "training": "extension extensions trainer trigger triggers updater updaters util",
    "training.extensions": """_snapshot computational_graph evaluator exponential_shift
        fail_on_nonnumber inverse_shift linear_shift log_report micro_average multistep_shift
        parameter_statistics plot_report polynomial_shift print_report progress_bar snapshot_writers
        step_shift util value_observation variable_statistics_plot variable_unchain warmup_shift""",
    "training.triggers": """early_stopping_trigger interval_trigger manual_schedule_trigger
        minmax_value_trigger once_trigger time_trigger""",
    "training.updaters": "multiprocess_parallel_updater parallel_updater standard_updater",
    "utils": "argument array conv conv_nd sparse type_check walker_alias",
}
SUBMODULES = {package: frozenset(names.split()) for package, names in _SUBMODULES.items()}

# Modules that offer the names of other modules than the package around them.
MOVED = {
    "_backend": ("backend",),
    "backends._cpu": ("devices.device",),
    "configuration": ("support.configuration",),
    "cuda": ("backends.cuda",),
    "dataset.convert": ("data.convert",),
    "dataset.download": ("support.downloads",),
    "dataset.tabular": ("data.tabular",),
    "distributed.extensions.checkpoint": ("distributed.checkpoints",),
    "distribution": ("core.distribution",),
    "function": ("core.function",),
    "functions.normalization": ("functions.normalization.standardizing", "functions"),
    "initializer": ("initializers",),
    "optimizer": ("core.optimizer", "optimizer_hooks"),
    "reporter": ("core.reporter", "core.summary"),
    "training.extensions.util": ("compat.internals",),
    "utils.conv_nd": ("utils.conv",),
    "variable": ("core.variable", "core.parameter"),
}

# Names outside Chainer's documentation that libraries use, as `module:name`.
UNDOCUMENTED = {
    "_get_link_hooks": "compat.internals:link_hooks",
    "dataset.convert._call_converter": "data.convert:call_converter",
    "dataset.convert._concat_arrays": "data.convert:stack_values",
    "dataset.convert._concat_arrays_with_padding": "data.convert:stack_values",
    "distributed.communicators.naive_communicator.NaiveCommunicator": (
        "distributed:CommunicatorBase"
    ),
    "functions.activation.relu.ReLU": "compat.internals:ReLU",
    "functions.pooling.average_pooling_2d.AveragePooling2D": "compat.internals:AveragePooling2D",
    "get_array_types": "compat.internals:array_types",
    "get_cpu_array_types": "compat.internals:cpu_array_types",
    "gradient_check.assert_allclose": "testing:assert_allclose",
    "initializers._get_initializer": "initializers:as_initializer",
    "link_hook._ForwardPostprocessCallbackArgs": "core.hooks:LinkCall",
    "link_hook._ForwardPreprocessCallbackArgs": "core.hooks:LinkCall",
    "optimizer._Hookable": "compat.pickles:RuleHooks",
    "should_use_cudnn": "compat.internals:should_use_cudnn",
    "utils.collections_abc": "compat.internals:collections_abc",
    "utils.conv_nd.as_tuple": "compat.internals:as_tuple",
    "utils.size_of_shape": "compat.internals:size_of_shape",
    "utils.type_check._argname": "core.type_check:_argname",
    "variable._create_variable": "compat.pickles:variable",
    "variable._recover_parameter": "compat.pickles:parameter",
}

# What stands in for a name of ours, below Chainer's packages alone.
VARIANTS = {
    "distributed.functions.pseudo_connect": "distributed.functions:pseudo_connect_all",
    "onnx.export": "onnx.variants:export",
    "onnx.export_testcase": "onnx.variants:export_testcase",
    "onnx.replace_func.as_funcnode": "onnx.variants:as_funcnode",
    "onnx.replace_func.fake_as_funcnode": "onnx.variants:fake_as_funcnode",
}

_KERNELS = "use cupy.ElementwiseKernel, cupy.ReductionKernel or cupy.RawKernel"
_CUDNN = "cuDNN is not used, so remove the call"
_TEST_CASES = "use pytest.mark.parametrize with gradient_check.check_backward"
_CONVERTERS = "give `external_converters` a function that returns nodes from onnx.helper.make_node"
_PROFILE = "use staticgraph.profile or function_hooks.TimerHook"

# What to do without each name that is left out.
LEFT_OUT = {
    "DebugMode": "use using_config('debug', True)",
    "backend.Intel64Device": "iDeep is not used; compile for the CPU with static_graph",
    "backends.cuda.clear_memo": "use cupy.clear_memo",
    "backends.cuda.cudnn": _CUDNN,
    "backends.cuda.elementwise": _KERNELS,
    "backends.cuda.get_max_workspace_size": _CUDNN,
    "backends.cuda.memoize": "use cupy.memoize",
    "backends.cuda.raw": _KERNELS,
    "backends.cuda.reduce": _KERNELS,
    "backends.cuda.set_max_workspace_size": _CUDNN,
    "computational_graph.DotNode": "give styles to build_computational_graph",
    "device_resident.DeviceResidentsVisitor": "override to_device",
    "function_hooks.CUDAProfileHook": _PROFILE,
    "function_hooks.CupyMemoryProfileHook": "use cupy.cuda.MemoryHook",
    "functions.theano": "write a FunctionNode",
    "get_compute_mode": "remove the call: the compiler chooses layouts itself",
    "get_function_hooks": "read config.function_hooks",
    "is_arrays_compatible": "compare backend.get_device_from_array of each array",
    "iterators.DaliIterator": "use MultiprocessIterator",
    "links.Parameter": "assign a Parameter inside init_scope",
    "links.TheanoFunction": "write a FunctionNode",
    "memory_layouts": "remove its uses: the compiler chooses layouts itself",
    "onnx.context": _CONVERTERS,
    "onnx.convert_parameter": _CONVERTERS,
    "onnx.onnx_helper": _CONVERTERS,
    "onnx.testing": "make the inputs with NumPy",
    "should_use_cudnn_tensor_core": _CUDNN,
    "testing.FunctionTestCase": _TEST_CASES,
    "testing.LinkInitializersTestCase": _TEST_CASES,
    "testing.LinkTestCase": _TEST_CASES,
    "testing.inject_backend_tests": _TEST_CASES,
    "testing.unary_math_function_unittest": _TEST_CASES,
    "types": "annotate with numpy.ndarray, Variable and the types of `typing`",
}
