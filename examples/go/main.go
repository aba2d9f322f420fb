// Streams a chat over gRPC, and cancels it after some tokens. From the repository's root:
//
//	protoc --proto_path=protos --go_out=examples/go --go_opt=module=baton \
//	    --go-grpc_out=examples/go --go-grpc_opt=module=baton baton/v1/inference.proto
//	cd examples/go && go mod init baton && go mod tidy
//	go run . -cancel-after 20 "Tell me a long story."
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"log"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	batonv1 "baton/v1"
)

func main() {
	address := flag.String("address", "127.0.0.1:50051", "the router's gRPC address")
	cancelAfter := flag.Int("cancel-after", 0, "cancel once this many tokens have come; 0 never does")
	flag.Parse()

	connection, err := grpc.Dial(*address, grpc.WithInsecure())
	if err != nil {
		log.Fatal(err)
	}
	defer connection.Close()

	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	chat := &batonv1.Chat{Messages: []*batonv1.ChatMessage{{Role: "user", Content: flag.Arg(0)}}}
	stream, err := batonv1.NewInferenceServiceClient(connection).GenerateStream(ctx, &batonv1.GenerateRequest{
		Prompt:   &batonv1.GenerateRequest_Chat{Chat: chat},
		Sampling: &batonv1.Sampling{Temperature: proto.Float64(0)},
	})
	if err != nil {
		log.Fatal(err)
	}

	for tokens := 0; ; {
		response, err := stream.Recv()
		switch {
		case err == io.EOF:
			fmt.Printf("\nfinished after %d tokens\n", tokens)
			return
		case status.Code(err) == codes.Canceled:
			fmt.Printf("\ncancelled after %d tokens\n", tokens)
			return
		case err != nil:
			log.Fatal(err)
		}
		for _, choice := range response.Choices {
			fmt.Print(choice.Text)
			tokens += len(choice.TokenIds)
		}
		if *cancelAfter > 0 && tokens >= *cancelAfter {
			cancel() // the workers stop within a step
		}
	}
}
