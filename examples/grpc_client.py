"""Streams a chat over gRPC, with nothing but stubs generated from protos/.

pip install grpcio-tools
python -m grpc_tools.protoc --proto_path=protos --python_out=examples --grpc_python_out=examples \
    protos/baton/v1/inference.proto
python examples/grpc_client.py "Why is the sky blue?"
"""

import argparse

import grpc

from baton.v1 import inference_pb2, inference_pb2_grpc

parser = argparse.ArgumentParser()
parser.add_argument("question")
parser.add_argument("--address", default="127.0.0.1:50051")
args = parser.parse_args()

request = inference_pb2.GenerateRequest(
    chat={"messages": [{"role": "user", "content": args.question}]},
    sampling={"temperature": 0},
    stopping={"max_tokens": 100},
)
with grpc.insecure_channel(args.address) as channel:
    for response in inference_pb2_grpc.InferenceServiceStub(channel).GenerateStream(request):
        for choice in response.choices:
            print(choice.text, end="", flush=True)
print(f"\n\n{response.routes[0]}", end="")
