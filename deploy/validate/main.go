// Command validate decodes the Kubernetes objects on its standard input strictly, so that a misspelt or misplaced
// field is an error. It is a module of its own, to keep Kubernetes out of batchfit's dependencies.
package main

import (
	"fmt"
	"io"
	"log"
	"os"
	"strings"

	apps "k8s.io/api/apps/v1"
	core "k8s.io/api/core/v1"
	policy "k8s.io/api/policy/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
)

func main() {
	if err := validate(); err != nil {
		log.Fatal(err)
	}
}

func validate() error {
	scheme, types := runtime.NewScheme(), runtime.NewSchemeBuilder(apps.AddToScheme, core.AddToScheme, policy.AddToScheme)
	if err := types.AddToScheme(scheme); err != nil {
		return err
	}
	text, err := io.ReadAll(os.Stdin)
	if err != nil {
		return err
	}
	decoder := serializer.NewCodecFactory(scheme, serializer.EnableStrict).UniversalDeserializer()
	for document := range strings.SplitSeq(strings.TrimPrefix(string(text), "---\n"), "\n---\n") {
		_, kind, err := decoder.Decode([]byte(document), nil, nil)
		if err != nil {
			return err
		}
		fmt.Println(kind.Kind, "is valid")
	}
	return nil
}
