# PPO on the demo's questions, small enough for one core. Add --reward_command or --reward_model_path, as
# tools/demo-online does. The run is very short, so the learning rate is high.
objective: ppo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
chat_template: inputs/demo/one-sentence.jinja
dataset_name: inputs/demo/train.jsonl
eval_dataset_name: inputs/demo/held-out.jsonl
output_dir: outputs/demo-online/ppo

use_peft: true
lora_target_modules: all-linear
lora_dropout: 0

max_prompt_length: 256
max_completion_length: 32
temperature: 0.7
kl_coef: 0.05
num_ppo_epochs: 1
lam: 1.0

learning_rate: 2.0e-4
max_steps: 30
global_batch_size: 8

eval_on_start: true
eval_steps: 10
eval_samples: 40 # Every held-out answer.
logging_steps: 1
save_strategy: "no"
