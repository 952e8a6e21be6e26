# Supervised tuning on the chosen answers of the demo's pairs.
objective: sft
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: inputs/demo/train.jsonl
eval_dataset_name: inputs/demo/held-out.jsonl
dataset_columns: completion=chosen # Rows with `messages`, `text` or `completion` need no such line.
output_dir: outputs/sft

learning_rate: 2.0e-5
warmup_steps: 2
num_train_epochs: 1
global_batch_size: 16
max_length: 1024

logging_steps: 1
eval_strategy: epoch
