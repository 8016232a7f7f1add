"""The layouts that a record may have. If it has the columns of several, the first is taken."""

from optimum_gaudi_ext.finetune.data.records import alpaca, standard

LAYOUTS = (
    standard.TEXT,
    standard.PAIR,
    standard.CHAT,
    alpaca.ALPACA,
)
