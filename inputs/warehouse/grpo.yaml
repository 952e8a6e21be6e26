# GRPO with Python tools, on questions that only a tool can answer. It goes on from the adapter of sft.yaml.
objective: grpo
model_name_or_path: outputs/warehouse/sft
dataset_name: outputs/warehouse/rows/train.jsonl
eval_dataset_name: outputs/warehouse/rows/held-out.jsonl
output_dir: outputs/warehouse/grpo

tools:
  - inputs.warehouse.task.price
  - inputs.warehouse.task.stock
  - inputs.warehouse.task.weight
  - inputs.warehouse.task.shelf
  - inputs.warehouse.task.year
reward_funcs: [inputs.warehouse.task.correct]
max_turns: 2
max_reset_length: 64
max_completion_length: 64
environment_cohorts: 1 # The tools answer at once.

num_generations: 4
global_batch_size: 64
beta: 0.05 # With no KL penalty and three times the rate, the model settles on one tool for all questions.
learning_rate: 1.0e-4
lr_scheduler_type: constant
max_steps: 60

eval_on_start: true
eval_steps: 60
pass_at_k: [1, 4]
logging_steps: 1
save_strategy: "no"
