# GRPO on all weights, on 16 H100s. Give it your prompts with --dataset_name, and your own reward_command.
objective: grpo
model_name_or_path: Qwen/Qwen3.5-35B-A3B
output_dir: outputs/qwen3.5-35b-a3b-grpo
reward_command: python3 inputs/brevity_reward.py

max_prompt_length: 1024
max_completion_length: 3072
num_generations: 8
global_batch_size: 256

learning_rate: 1.0e-6
lr_scheduler_type: constant
max_steps: 200
