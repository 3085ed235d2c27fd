"""`pretrain` and `finetune`: their data, the update, the loop and the run folder."""
