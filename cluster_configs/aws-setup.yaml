# CloudFormation, deployed once: the security group, image repository and roles that aws.yaml names.
Parameters:
  Bucket:
    Type: String
  SshCidr:
    Type: String
    Description: Your own address, such as 203.0.113.7/32
    AllowedPattern: '[0-9.]+/(1[6-9]|2[0-9]|3[0-2])'

Resources:
  Group:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: SSH from one address, and anything between the nodes
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: {Ref: SshCidr}}
  BetweenNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: {"Fn::GetAtt": [Group, GroupId]}
      SourceSecurityGroupId: {"Fn::GetAtt": [Group, GroupId]}
      IpProtocol: "-1"

  Images:
    Type: AWS::ECR::Repository
    Properties: {RepositoryName: synvis}

  BucketAccess:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket, s3:GetBucketLocation]
            Resource: {"Fn::Sub": "arn:aws:s3:::${Bucket}"}
          - Effect: Allow
            Action: [s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: {"Fn::Sub": "arn:aws:s3:::${Bucket}/*"}
          - Effect: Allow
            Action: [ecr:GetAuthorizationToken]
            Resource: "*"
          - Effect: Allow
            Action: [ecr:BatchCheckLayerAvailability, ecr:BatchGetImage, ecr:GetDownloadUrlForLayer]
            Resource: {"Fn::GetAtt": [Images, Arn]}
  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      ManagedPolicyArns: [{Ref: BucketAccess}]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: "sts:AssumeRole", Principal: {Service: ec2.amazonaws.com}}
  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      ManagedPolicyArns: [{Ref: BucketAccess}]
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Action: "sts:AssumeRole", Principal: {Service: ec2.amazonaws.com}}
      Policies:
        - PolicyName: autoscale
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: ["ec2:Describe*", "ec2:RunInstances"]
                Resource: "*"
              - Effect: Allow
                Action: ["ec2:CreateTags"]
                Resource: "*"
                Condition: {StringEquals: {"ec2:CreateAction": RunInstances}}
              - Effect: Allow
                Action: ["ec2:CreateTags", "ec2:TerminateInstances"]
                Resource: "*"
                Condition: {StringEquals: {"aws:ResourceTag/ray-cluster-name": synvis}}
              - Effect: Allow
                Action: ["iam:PassRole"]
                Resource: {"Fn::GetAtt": [WorkerRole, Arn]}
              # An account's first spot request makes this role. Making it here would fail the
              # stack in every account that has it already.
              - Effect: Allow
                Action: ["iam:CreateServiceLinkedRole"]
                Resource: arn:aws:iam::*:role/aws-service-role/spot.amazonaws.com/AWSServiceRoleForEC2Spot*
                Condition: {StringEquals: {"iam:AWSServiceName": spot.amazonaws.com}}
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: synvis-head, Roles: [{Ref: HeadRole}]}
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: synvis-worker, Roles: [{Ref: WorkerRole}]}

Outputs:
  SecurityGroupId:
    Value: {"Fn::GetAtt": [Group, GroupId]}
  Image:
    Value: {"Fn::GetAtt": [Images, RepositoryUri]}
