# The roles that aws-cluster.yaml gives its machines, as a CloudFormation template. NOT RUN on AWS.
# Every machine may use one bucket. The head may also start workers, and hand them their role.
AWSTemplateFormatVersion: "2010-09-09"

Parameters:
  Bucket:
    Type: String
    Description: The bucket that jobs read and write.

Resources:
  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      RoleName: rayreduce-worker
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: "sts:AssumeRole", Principal: {Service: ec2.amazonaws.com}}

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      RoleName: rayreduce-head
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: "sts:AssumeRole", Principal: {Service: ec2.amazonaws.com}}
      ManagedPolicyArns: ["arn:aws:iam::aws:policy/AmazonEC2FullAccess"]  # as Ray's own head has

  UseBucket:
    Type: AWS::IAM::Policy
    Properties:
      PolicyName: use-bucket
      Roles: [{Ref: HeadRole}, {Ref: WorkerRole}]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: s3:ListBucket
            Resource: {"Fn::Sub": "arn:aws:s3:::${Bucket}"}
          - Effect: Allow
            Action:
              - s3:GetObject
              - s3:PutObject
              - s3:DeleteObject
              - s3:ListMultipartUploadParts
              - s3:AbortMultipartUpload
            Resource: {"Fn::Sub": "arn:aws:s3:::${Bucket}/*"}

  StartWorkers:
    Type: AWS::IAM::Policy
    Properties:
      PolicyName: start-workers
      Roles: [{Ref: HeadRole}]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: "iam:PassRole", Resource: {"Fn::GetAtt": [WorkerRole, Arn]}}

  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: rayreduce-worker, Roles: [{Ref: WorkerRole}]}

  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: rayreduce-head, Roles: [{Ref: HeadRole}]}
