"""Families of ops, as their plain names separated by spaces."""

ANY = ""
LOGS = "log log2 log10"
SOFTMAXES = "softmax log_softmax masked_softmax softmin"
ATTENTIONS = "multi_head_attention transformer_encoder_layer_fwd"
CLASS_LOSSES = "cross_entropy_loss nll_loss nll_loss_nd nll_loss2d nll_loss_forward"
MEAN_LOSSES = (
    "mse_loss l1_loss smooth_l1_loss huber_loss binary_cross_entropy kl_div poisson_nll_loss "
    "binary_cross_entropy_with_logits margin_ranking_loss triplet_margin_loss soft_margin_loss "
    f"cosine_embedding_loss hinge_embedding_loss {CLASS_LOSSES}"
)
SPREADS = "std var std_mean var_mean"
NORMS = "norm vector_norm matrix_norm frobenius_norm"
NORMALIZATIONS = "layer_norm group_norm batch_norm instance_norm rms_norm"
PRODUCTS = (
    "matmul mm bmm mv dot addmm baddbmm addmv linear bilinear einsum tensordot outer convolution "
    "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d"
)
# From finite inputs, these have no way to Inf but a result that is too large.
ARITHMETIC = (
    "add sub mul square addcmul lerp sum nansum mean cumsum prod cumprod index_add scatter_add "
    "cdist dist pairwise_distance hypot ldexp matrix_power matrix_exp det mse_loss l1_loss "
    f"smooth_l1_loss huber_loss fft_fft fft_rfft stft {SPREADS} {NORMS} {PRODUCTS} "
    f"{CLASS_LOSSES}"
)
ARITHMETIC_BACKWARD = " ".join(
    f"{name}Backward"
    for name in (
        "Add", "Sub", "Mul", "Sum", "Mean", "Expand", "Addcmul", "Mm", "Bmm", "Mv", "Dot", "Addmm",
        "Baddbmm", "Linear", "Convolution", "Embedding", "Index", "ToCopy", "MseLoss", "Exp",
        "NllLoss", "Softmax", "LogSoftmax", "Rsqrt", "Reciprocal",
    )
)  # fmt: skip
LOGS_BACKWARD = "LogBackward Log2Backward Log10Backward Log1PBackward"
NORMS_BACKWARD = "NormBackward LinalgVectorNormBackward"
