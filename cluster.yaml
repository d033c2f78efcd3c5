# A rayreduce cluster on machines that you can reach over SSH. Fill in the addresses and the user,
# then, from this folder:
#
#     ray up cluster.yaml
#     ray attach cluster.yaml
#     ray down cluster.yaml
#
# Each machine needs sshd, rsync and the same Python (3.11 to 3.13, with venv). docs/clusters.md
# has the whole walk.
cluster_name: rayreduce

provider:
  type: local
  head_ip: 192.0.2.10
  worker_ips: [192.0.2.11, 192.0.2.12]

auth:
  ssh_user: ubuntu
  # Ray copies this key to the head, which starts the workers. Make one for this cluster alone.
  ssh_private_key: ~/.ssh/rayreduce

# `ray up` makes ~/.ray/auth_token and gives it to every machine. Without it a client gets nothing.
auth_mode: token

file_mounts:
  ~/rayreduce: .
rsync_exclude: ["**/.git", "**/.venv*", "**/__pycache__", "**/.*_cache"]
rsync_filter: [.gitignore]

setup_commands:
  - test -x ~/.rayreduce/venv/bin/pip || python3 -m venv ~/.rayreduce/venv
  # Every machine needs the same Ray, even one that joins after a newer has come out.
  - ~/.rayreduce/venv/bin/pip install --quiet ~/rayreduce ray==2.61.0
  # What Ray and your own shells on the machines get. Put RAYREDUCE_HOME on a large, lasting disk.
  # Ray reports once even that its usage reports are off, so that goes to a closed port.
  - |
    cat > ~/.rayreduce/env <<'END'
    export PATH=~/.rayreduce/venv/bin:$PATH
    export RAYREDUCE_HOME=~/.rayreduce/home
    export RAY_ADDRESS=auto RAY_AUTH_MODE=token
    export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
    END
  - grep -qs rayreduce/env ~/.bashrc || echo '. ~/.rayreduce/env' >> ~/.bashrc

# The health checks give up on a silent machine within 5 s, where Ray's own take a minute.
# Version 2 of the autoscaler may leave listed workers unstarted.
head_start_ray_commands:
  - ray stop
  - >-
    ulimit -n "$(ulimit -Hn)";
    RAY_health_check_initial_delay_ms=0 RAY_health_check_period_ms=500
    RAY_health_check_timeout_ms=1000 RAY_health_check_failure_threshold=3
    RAY_enable_autoscaler_v2=0
    ray start --head --port=6379 --autoscaling-config=~/ray_bootstrap_config.yaml
    --include-dashboard=false --disable-usage-stats

worker_start_ray_commands:
  - ray stop
  - ulimit -n "$(ulimit -Hn)"; ray start --address=$RAY_HEAD_IP:6379
