# A reward model from the demo's pairs: a direct answer scores above a rambling one. tools/demo-online trains it.
objective: reward
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: inputs/demo/train.jsonl
eval_dataset_name: inputs/demo/held-out.jsonl
output_dir: outputs/demo-online/reward

center_rewards_coefficient: 0.01
learning_rate: 1.0e-4
warmup_steps: 2
num_train_epochs: 1
global_batch_size: 16
max_length: 512

eval_on_start: true
logging_steps: 1
save_strategy: "no"
