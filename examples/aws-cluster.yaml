# A rayreduce cluster on EC2. NOT RUN: this file is only checked against Ray's schema.
#
# Fill in both ImageIds, have boto3 and AWS credentials at hand, and from the top of the checkout:
#
#     aws cloudformation deploy --stack-name rayreduce --template-file examples/aws-roles.yaml \
#         --capabilities CAPABILITY_NAMED_IAM --parameter-overrides Bucket=YOUR-BUCKET
#     ray up examples/aws-cluster.yaml
#
# The machines cost money until `ray down`. docs/clusters.md has the rest.
cluster_name: rayreduce

provider:
  type: aws
  region: us-west-2
  availability_zone: us-west-2a
  # `ray down` stops the machines and keeps their disks, and so the block store. Disks cost too.
  cache_stopped_nodes: true

auth:
  ssh_user: ubuntu

# Workers of a fixed number store blocks. Add a type whose number may vary, for compute alone.
max_workers: 4
head_node_type: head
available_node_types:
  head:
    resources: {}
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: ami-00000000000000000  # Ubuntu 24.04 for amd64, in your region
      IamInstanceProfile: {Name: rayreduce-head}
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeType: gp3, VolumeSize: 500}}
  worker:
    min_workers: 4
    max_workers: 4
    resources: {}
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: ami-00000000000000000  # the same
      IamInstanceProfile: {Name: rayreduce-worker}  # Ray itself gives workers no role, and so no S3
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeType: gp3, VolumeSize: 500}}

# `ray up` makes ~/.ray/auth_token and gives it to every machine. Without it a client gets nothing.
auth_mode: token

file_mounts:
  ~/rayreduce: .
rsync_exclude: ["**/.git", "**/.venv*", "**/__pycache__", "**/.*_cache"]
rsync_filter: [.gitignore]

setup_commands:
  - cloud-init status --wait; sudo apt-get update -q && sudo apt-get install -qy python3-venv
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

head_setup_commands:
  - ~/.rayreduce/venv/bin/pip install --quiet boto3

# The health checks give up on a silent machine within 5 s, where Ray's own take a minute.
# The autoscaler is version 1, as in cluster.yaml.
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
