# ORPO on a chat model. Replace the model and the two files with your own, here or with flags.
objective: orpo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: inputs/demo/train.jsonl
eval_dataset_name: inputs/demo/held-out.jsonl
output_dir: outputs/orpo

beta: 0.1 # The weight of the odds-ratio term beside the chosen answer's likelihood.
learning_rate: 8.0e-6
lr_scheduler_type: cosine
warmup_steps: 2
num_train_epochs: 3
global_batch_size: 32 # The same model results on any number of ranks.
max_length: 1024

logging_steps: 1
eval_strategy: epoch
save_steps: 100
