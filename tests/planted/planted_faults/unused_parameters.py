"""Parameters of today's architectures that are loaded and never used."""

from planted_faults.catalogue import fault
from planted_faults.patching import after_loading


@fault("router-bias-dropped", "parity.prompt", "parity.decode", model="glm4_moe")
def router_bias_dropped():
    """The bias that steers the choice of experts is never added."""

    @after_loading
    def _(model):
        for name, bias in model.named_parameters():
            if name.endswith("e_score_correction_bias"):
                bias.data.zero_()


@fault("attention-sinks-dropped", "parity.prompt", "parity.decode", model="gpt_oss")
def attention_sinks_dropped():
    """The sinks take no share of the attention."""

    @after_loading
    def _(model):
        for name, sinks in model.named_parameters():
            if name.endswith("sinks"):
                sinks.data.fill_(-100)
